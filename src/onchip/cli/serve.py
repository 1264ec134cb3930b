"""`onchip serve`."""

from typing import Annotated, Any

import typer

import onchip
from onchip.cli import common
from onchip.runtime.errors import OnchipError
from onchip.runtime.notes import say


def serve(
    run: common.RunArgument,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines connect.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any that is free.")] = 8000,
    allow_host: Annotated[
        list[str] | None, common.option("NAME", "Also answer to this host name. Can be repeated.")
    ] = None,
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
