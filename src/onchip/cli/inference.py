"""`onchip eval` and `onchip predict`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_table
from onchip.core.text import percent

MATRIX_CLASSES = 20
TABLE_CLASSES = 40


def eval(
    run: common.RunArgument,
    data: common.DataArgument,
    split: common.SplitOption = None,
    device: common.DeviceOption = "auto",
    against: Annotated[
        Literal["cpu", "gpu", "tpu"] | None,
        typer.Option(help="Also compute there, in float32, and compare.", show_default=False),
    ] = None,
    devices: common.DevicesOption = None,
    precision: common.PrecisionOption = "auto",
    classes: common.ClassesOption = None,
    strict: common.StrictOption = False,
    cache: common.CacheOption = None,
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Score a model on labelled images."""
    common.run_command(
        lambda: onchip.eval(
            run,
            data,
            split=split,
            device=device,
            against=against,
            devices=devices,
            precision=precision,
            classes=classes,
            strict=strict,
            cache=cache,
            pixels=pixels,
            model_classes=model_classes,
            model_config=model_config,
        ),
        _show_scores,
        as_json=as_json,
        debug=debug,
    )


def _show_scores(result: Result) -> None:
    which = "" if result["split"] == "all" else f"{result['split']} "
    device = result["device"]
    echo(
        f"{result['accuracy']:.2%} accuracy on {result['count']:,} {which}images (loss "
        f"{result['loss']:.4f}), computed on {device['count']} x {device['name']}\n"
    )
    rows = result["per_class"]
    if len(rows) > TABLE_CLASSES:
        echo(f"The {TABLE_CLASSES} weakest classes; --json has all {len(rows):,}.")
        rows = sorted(rows, key=lambda row: (not row["count"], row["f1"]))[:TABLE_CLASSES]
    figures = ("precision", "recall", "f1")
    echo_table(
        ("class", "images", "precision", "recall", "F1"),
        ((row["name"], row["count"], *(percent(row[key]) for key in figures)) for row in rows),
    )
    _show_confusion([row["name"] for row in result["per_class"]], result["confusion"])
    if result["against"]:
        _show_agreement(result["against"], device["precision"])


def _show_agreement(other: Result, precision: str) -> None:
    device, differing, same, count = (other[k] for k in ("device", "differing", "same", "count"))
    echo(
        f"\nAgainst {device['name']} in float32 ({other['accuracy']:.2%} accuracy):\n"
        f"The answer in {precision} is the same for {same:,} of {count:,} images.\n"
        f"The largest difference in any probability is {other['largest_difference']:.1e}."
    )
    if differing:
        keys = ("path", "label", "confidence", "other_label", "other_confidence")
        rows = (
            [f"{d[k]:.1%}" if "confidence" in k else d[k] for k in keys] for d in differing[:10]
        )
        echo_table(("image", "label", "", "there", ""), rows, left=5)


def _show_confusion(names: list[str], matrix: list[list[int]]) -> None:
    if len(names) <= MATRIX_CLASSES:
        echo("\nConfusion matrix: a row for each true class, a column for each predicted one")
        numbers = [str(number) for number in range(len(names))]
        rows = zip(numbers, names, matrix, strict=True)
        echo_table(("", "", *numbers), ((n, name, *row) for n, name, row in rows), left=2)
        return
    cells = ((n, i, j) for i, row in enumerate(matrix) for j, n in enumerate(row) if n and i != j)
    if worst := sorted(cells, reverse=True)[:10]:
        echo("\nThe commonest confusions; --json has the whole matrix.")
        echo_table(
            ("true", "predicted", "images"), ((names[i], names[j], n) for n, i, j in worst), 2
        )


def predict(
    run: common.RunArgument,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE|DATA", help="Files and folders, or one DATA.")
    ],
    split: common.SplitOption = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the first N images.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a grid: .png, .jpg, .pdf or .svg.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV table.")] = None,
    device: common.DeviceOption = "auto",
    devices: common.DevicesOption = None,
    precision: common.PrecisionOption = "auto",
    classes: common.ClassesOption = None,
    strict: common.StrictOption = False,
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Name the class of each image."""
    common.run_command(
        lambda: onchip.predict(
            run,
            *images,
            split=split,
            limit=limit,
            plot=plot,
            csv=csv,
            device=device,
            devices=devices,
            precision=precision,
            classes=classes,
            strict=strict,
            pixels=pixels,
            model_classes=model_classes,
            model_config=model_config,
        ),
        _show_predictions,
        as_json=as_json,
        debug=debug,
    )


def _show_predictions(result: Result) -> None:
    predictions = result["predictions"]
    echo_table(
        ("image", "label", "confidence", ""),
        (
            (
                p["path"],
                p["label"],
                f"{p['confidence']:.1%}".rjust(10),
                f"wrong: it is {p['truth']}" if p["correct"] is False else "",
            )
            for p in predictions
        ),
        left=4,
    )
    if known := [p["correct"] for p in predictions if p["correct"] is not None]:
        echo(f"{sum(known):,} of {len(known):,} labelled images are right.")
