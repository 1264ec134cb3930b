"""`onchip label` and `onchip similar`."""

from typing import Annotated

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo_table, option
from onchip.cli.serve import run_server


def label(
    data: common.DataArgument,
    classes: Annotated[str | None, option("A,B|FILE", "Classes to begin with.")] = None,
    model: Annotated[
        str | None, option("NAME", "Weights for the features. SigLIP's also know words.")
    ] = None,
    out: Annotated[
        str, typer.Option(metavar="FILE.csv", help="Holds your choices, and is continued.")
    ] = "labels.csv",
    port: common.PortOption = 8001,
    host: common.HostOption = "127.0.0.1",
    allow_host: common.AllowHostOption = None,
    task: common.TaskOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    image_size: common.ImageSizeOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    cache: common.CacheOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Label images in a local page that learns as you go, until Ctrl-C."""
    settings = {name: value for name, value in locals().items() if name not in ("as_json", "debug")}
    settings["allow_host"] = allow_host or ()
    run_server(lambda: onchip.label(**settings), as_json, debug)


def similar(
    data: common.DataArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="An image file, or words.")],
    top: Annotated[int, typer.Option(metavar="N", help="How many images to list.")] = 10,
    model: Annotated[
        str | None,
        option("NAME", "Weights for the features. Default: DINOv2; for words, SigLIP 2."),
    ] = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    image_size: common.ImageSizeOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    strict: common.StrictOption = False,
    cache: common.CacheOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """List the images that are most like an image or a description."""
    settings = {name: value for name, value in locals().items() if name not in ("as_json", "debug")}

    def show(result: Result) -> None:
        rows = ((match["path"], f"{match['similarity']:.3f}") for match in result["matches"])
        echo_table(("image", "similarity"), rows)

    common.run_command(lambda: onchip.similar(**settings), show, as_json=as_json, debug=debug)
