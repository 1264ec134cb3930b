"""`onchip export`."""

import textwrap
from typing import Annotated, Literal

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo


def export(
    run: common.RunArgument,
    to: Annotated[
        Literal["onnx", "tflite", "keras", "h5"] | None,
        typer.Option(help="The format. h5 also loads in Keras 2.", show_default=False),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: in the run's folder.", show_default=False),
    ] = None,
    any_size: Annotated[
        bool, typer.Option("--any-size", help="ONNX: resize and crop inside the file.")
    ] = False,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="Add an output that flags unfamiliar images.")
    ] = False,
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Write a model as ONNX, .tflite, .keras or .h5, checked in that runtime."""
    common.run_command(
        lambda: onchip.export(
            run,
            to=to,
            out=out,
            any_size=any_size,
            unknown=unknown,
            pixels=pixels,
            model_classes=model_classes,
            model_config=model_config,
        ),
        _show,
        as_json=as_json,
        debug=debug,
    )


def _show(result: Result) -> None:
    echo(f"Wrote {result['path']} ({result['bytes'] / 1e6:.1f} MB).")
    echo(
        f"Checked in {result['runtime']}: the largest difference in an output is "
        f"{result['largest_difference']:.1e}."
    )
    echo("\nTo use it:\n")
    echo(textwrap.indent(result["usage"], "    "))
