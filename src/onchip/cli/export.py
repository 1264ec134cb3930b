"""`onchip export`."""

import textwrap
from typing import Annotated, Literal

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo
from onchip.core.text import first_few
from onchip.runs.scores import format_score


def export(
    run: common.RunArgument,
    to: Annotated[
        Literal["onnx", "bundle", "tflite", "keras", "h5"] | None,
        typer.Option(
            help="A bundle also predicts and serves. h5 also loads in Keras 2.", show_default=False
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Default: in the run's folder.", show_default=False),
    ] = None,
    any_size: Annotated[
        bool, typer.Option("--any-size", help="ONNX: resize and crop inside the file.")
    ] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise, for a quarter of the size. Needs --data.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(
            "--data",
            metavar="DATA",
            show_default=False,
            help="The data that the model was trained on, for the check and for --int8.",
        ),
    ] = None,
    max_loss: Annotated[
        float | None, common.option("POINTS", "For --int8: the score that may be lost. Default: 1.")
    ] = None,
    unknown: Annotated[
        bool | None,
        typer.Option(
            "--unknown/--no-unknown",
            help="Keep the features that flag unfamiliar images. Default: if the model has them.",
            show_default=False,
        ),
    ] = None,
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Write a model as ONNX, a bundle, .tflite, .keras or .h5, checked in that runtime."""
    common.run_command(
        lambda: onchip.export(
            run,
            to=to,
            out=out,
            any_size=any_size,
            int8=int8,
            data=data,
            max_loss=max_loss,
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
    when = " before quantising" if "int8" in result else ""
    echo(
        f"Checked in {result['runtime']}{when}: the largest difference in an output is "
        f"{result['largest_difference']:.1e}."
    )
    if result["agreement"]:
        _show_agreement(result["agreement"])
    if "int8" in result:
        _show_int8(result)
    echo("\nTo use it:\n")
    echo(textwrap.indent(result["usage"], "    "))


def _show_agreement(found: Result) -> None:
    if found["count"]:
        echo(
            f"From file to answer, it agrees with `predict` on {found['same']} of {found['count']} "
            f"real files. The largest difference is {found['largest_difference']:.1e}."
        )
    if found["differing"]:
        echo(f"It differs on {first_few(found['differing'], 3)}.")
    if found["refused"]:
        echo(f"The code below refuses {first_few(found['refused'], 3)}. A bundle reads them.")


def _show_int8(result: Result) -> None:
    score, int8 = result["accuracy"], result["int8"]
    echo(f"\nIt has {int8['method']}.")
    heading = {"map": "mAP", "r2": "R2"}.get(score["metric"], "Accuracy")
    rows = (
        (
            name,
            format_score(score["metric"], score[when]),
            f"{int8['bytes'][when] / 1e6:.2f} MB",
            f"{int8['milliseconds'][when]:.2f} ms",
        )
        for name, when in (("float", "before"), ("int8", "after"))
    )
    common.echo_table(("", f"{heading} on {score['count']:,} images", "Size", "One image"), rows)
