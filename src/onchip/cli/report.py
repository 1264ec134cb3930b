"""`onchip report` and `onchip board`."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import echo
from onchip.runtime.errors import OnchipError
from onchip.runtime.notes import say


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page. Default: RUN/report.html.")
    ] = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Write a run's report: one HTML file that opens offline."""
    common.run_command(
        lambda: onchip.report(run, out=out),
        lambda result: echo(result["report"]),
        as_json=as_json,
        debug=debug,
    )


def board(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN", help="Run folders, or a folder of them.")
    ],
    port: Annotated[
        int | None, typer.Option(metavar="N", help="Default: 6006, or any other that is free.")
    ] = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Show runs in TensorBoard, on this machine only, until Ctrl-C."""
    for name in ("SIGTERM", "SIGHUP"):  # Python's own ending would leave TensorBoard running.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(0))
    server: Any = common.run_command(
        lambda: onchip.board(*runs, port=port),
        lambda result: print(result["url"], flush=True),
        as_json=as_json,
        debug=debug,
    )
    with server, contextlib.suppress(KeyboardInterrupt):
        say("TensorBoard is ready. Ctrl-C stops it.")
        try:
            server.wait()
        except OnchipError as error:
            say(f"{error.heading}: {error}")
            raise typer.Exit(error.exit_status) from None
