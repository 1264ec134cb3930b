"""`onchip serve`."""

from collections.abc import Callable
from typing import Any

import typer

import onchip
from onchip.cli import common
from onchip.runtime.errors import OnchipError
from onchip.runtime.notes import say


def serve(
    run: common.RunArgument,
    host: common.HostOption = "127.0.0.1",
    port: common.PortOption = 8000,
    allow_host: common.AllowHostOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Answer predictions over HTTP, with a page for trying the model, until Ctrl-C."""

    def start() -> Any:
        return onchip.serve(
            run,
            host=host,
            port=port,
            allow_host=allow_host or (),
            device=device,
            precision=precision,
            pixels=pixels,
            model_classes=model_classes,
            model_config=model_config,
        )

    run_server(start, as_json, debug)


def run_server(start: Callable[[], Any], as_json: bool, debug: bool) -> None:
    """Call `start`, print the address of the server that it returns, and wait for a signal."""
    server: Any = common.run_command(
        start, lambda _: None, show_json=lambda _: None, as_json=as_json, debug=debug
    )
    try:
        server.run_until_signal(
            lambda: common.print_json(server) if as_json else print(server["url"], flush=True)
        )
    except OnchipError as error:
        say(f"{error.heading}: {error}")
        raise typer.Exit(error.exit_status) from None
