"""`onchip cache`."""

from typing import Annotated

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_table
from onchip.core.text import format_bytes


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove everything that no running command uses.")
    ] = False,
    cache: Annotated[str | None, common.option("DIR", "A folder given as --cache before.")] = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Show what the cache holds, or empty it."""
    common.run_command(
        lambda: onchip.cache(clear=clear, cache=cache),
        lambda result: _show(result, clear),
        as_json=as_json,
        debug=debug,
    )


def _show(result: Result, cleared: bool) -> None:
    if cleared:
        echo(f"Removed {format_bytes(result['removed_bytes'])}.")
    size, limit = format_bytes(result["bytes"]), format_bytes(result["limit_bytes"])
    echo(f"{result['path']} holds {size}. Its limit is {limit} (ONCHIP_CACHE_LIMIT).")
    if not result["kinds"]:
        return
    echo()
    rows = [
        [k["description"], k["entries"], format_bytes(k["bytes"]), format_bytes(k["in_use_bytes"])]
        for k in result["kinds"]
    ]
    echo_table(("content", "entries", "size", "in use"), rows)
    if cleared:
        echo("\nWhat remains is in use, may not have been uploaded yet, or cannot be deleted.")
