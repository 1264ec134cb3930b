"""`onchip eval` and `onchip predict`."""

import collections
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_table
from onchip.core.text import first_few, percent
from onchip.runs.scores import score_line

MATRIX_CLASSES = 20
TABLE_CLASSES = 40
PREVIEW_ROWS = 20
ROWS_PER_TABLE = 10_000


def eval(
    run: common.RunArgument,
    data: common.DataArgument,
    split: common.SplitOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    group_by: common.GroupByOption = None,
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
            label=label,
            encoding=encoding,
            bands=bands,
            group_by=group_by,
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
    echo(f"{score_line(result)} on {result['count']:,} {which}images")
    echo(f"Loss {result['loss']:.4f}, computed on {device['count']} x {device['name']}")
    if "per_class" in result:
        _show_classes(result["per_class"])
    if "confusion" in result:
        _show_confusion([row["name"] for row in result["per_class"]], result["confusion"])
    if result["against"]:
        _show_agreement(result["against"], device["precision"])


def _show_classes(rows: list[Result]) -> None:
    echo()
    figures = {"precision": "precision", "recall": "recall", "f1": "F1", "average_precision": "AP"}
    figures = {key: heading for key, heading in figures.items() if key in rows[0]}
    if len(rows) > TABLE_CLASSES:
        echo(f"The {TABLE_CLASSES} weakest classes; --json has all {len(rows):,}.")
        rows = sorted(rows, key=lambda row: (not row["count"], row["f1"] or 0))[:TABLE_CLASSES]
    echo_table(
        ("class", "images", *figures.values()),
        (
            (
                row["name"],
                row["count"],
                *(percent(row[key], 0 if row["count"] < 100 else 1) for key in figures),
            )
            for row in rows
        ),
    )


def _show_agreement(other: Result, precision: str) -> None:
    device, differing, same, count = (other[k] for k in ("device", "differing", "same", "count"))
    echo(
        f"\nAgainst {device['name']} in float32: {score_line(other)}\n"
        f"The answer in {precision} is the same for {same:,} of {count:,} images.\n"
        f"The largest difference in any output is {other['largest_difference']:.1e}."
    )
    rows = []
    for here in differing[:10]:
        there = {key.removeprefix("other_"): here[key] for key in here if key.startswith("other_")}
        rows.append((here["path"], *(" ".join(_answer(a, None).values()) for a in (here, there))))
    if rows:
        echo_table(("image", "here", "there"), rows, left=3)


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
        list[str],
        typer.Argument(metavar="IMAGE|DATA", help="Files, folders and videos, or one DATA."),
    ],
    split: common.SplitOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    group_by: common.GroupByOption = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the first N images.")] = None,
    top: Annotated[int, typer.Option(metavar="N", help="List the N likeliest classes.")] = 1,
    every: Annotated[
        float | None, common.option("SECONDS", "Of a video, take one frame this often.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a grid: .png, .jpg, .pdf or .svg.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV table.")] = None,
    sort: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy each image into its class's folder.")
    ] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw where each answer came from.")
    ] = None,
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
    """Predict each image's class, labels or number."""
    omitted = {} if as_json else {"probabilities": None}
    # Predictions wait in a file, so that memory does not grow with their number and stdout stays
    # empty if the command fails.
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        common.run_command(
            lambda: onchip.predict(
                run,
                *images,
                split=split,
                label=label,
                encoding=encoding,
                bands=bands,
                group_by=group_by,
                limit=limit,
                top=top,
                every=every,
                plot=plot,
                csv=csv,
                sort=sort,
                heatmaps=heatmaps,
                on_prediction=lambda found: print(json.dumps({**found, **omitted}), file=spool),
                device=device,
                devices=devices,
                precision=precision,
                classes=classes,
                strict=strict,
                pixels=pixels,
                model_classes=model_classes,
                model_config=model_config,
            ),
            lambda result: _show_predictions(result, spool, preview=bool(csv or sort)),
            show_json=lambda result: _print_json(result, spool),
            as_json=as_json,
            debug=debug,
        )


def _print_json(result: Result, spool: IO[str]) -> None:
    spool.seek(0)
    print('{\n  "predictions": [', end="")
    for position, line in enumerate(spool):
        print("," * bool(position), line.rstrip(), sep="\n    ", end="")
    others = {key: value for key, value in result.items() if key != "predictions"}
    print("\n  ]," + json.dumps(others, indent=2, allow_nan=False).removeprefix("{"), flush=True)


def _read(spool: IO[str]) -> Iterator[Result]:
    spool.seek(0)
    return map(json.loads, spool)


def _show_predictions(result: Result, spool: IO[str], preview: bool) -> None:
    count = result["count"]
    shown = itertools.islice(_read(spool), PREVIEW_ROWS if preview else None)
    while part := list(itertools.islice(shown, ROWS_PER_TABLE)):
        header = ("image", *_answer(part[0], result["decimals"]), "")
        rows = ((_name(p), *_answer(p, result["decimals"]).values(), _remarks(p)) for p in part)
        echo_table(header, rows, left=len(header))
    if preview and count > PREVIEW_ROWS:
        echo(f"... and {count - PREVIEW_ROWS:,} more")
    totals = collections.Counter((p["correct"], p["unknown"]) for p in _read(spool))
    right, wrong = (sum(n for (c, _), n in totals.items() if c is kind) for kind in (True, False))
    if unknown := sum(n for (_, flag), n in totals.items() if flag):
        echo(f"Unknown (unlike the training images): {unknown:,} of {count:,}.")
    if referred := sum(prediction["refer"] for prediction in _read(spool)):
        echo(f"Referred to a person: {referred:,} of {count:,}.")
    if result["sorted"]:
        folders = [f"{name} {images:,}" for name, images in result["sorted"].items()]
        echo(f"Sorted: {first_few(folders, TABLE_CLASSES)}.")
    if right + wrong:
        echo(f"{right:,} of {right + wrong:,} labelled images are right.")
    trained, scores = result["trained_on"], result["scores"]
    if trained:
        echo(f"The model trained on {trained:,} of these {count:,} images.")
    if scores:
        which = f"{'other ' * bool(trained)}{scores['count']:,}"
        echo(f"On the {which} with labels: {score_line(scores)}.")


def _name(prediction: Result) -> str:
    when = f" at {prediction['time']:.3f} s" if "time" in prediction else ""
    return prediction["path"] + when


def _answer(prediction: Result, decimals: int | None) -> dict[str, str]:
    """A prediction's cells, by their columns' headings."""
    if "value" in prediction:
        return {
            "value": format(prediction["value"], ",.12g" if decimals is None else f",.{decimals}f")
        }
    if "score" in prediction:
        return {"label": prediction["label"], "score": f"{prediction['score']:.2f}".rjust(5)}
    if "labels" in prediction:
        pairs = zip(prediction["labels"], prediction["confidences"], strict=True)
        return {"labels": ", ".join(f"{name} {share:.0%}" for name, share in pairs) or "-"}
    return {"label": prediction["label"], "confidence": f"{prediction['confidence']:.1%}".rjust(10)}


def _remarks(prediction: Result) -> str:
    truth: Any = prediction["truth"]
    chosen = prediction.get("labels", [prediction.get("label")])
    others = [entry for entry in prediction["top"] if entry["label"] not in chosen]
    remarks = [flag for flag in ("unknown", "refer") if prediction[flag]]
    if len(prediction["top"]) > 1 and others:
        remarks.append("then " + ", ".join(f"{e['label']} {e['confidence']:.1%}" for e in others))
    if prediction["correct"] is False:
        remarks.append(
            f"wrong: it is {truth if isinstance(truth, str) else ', '.join(truth) or 'none'}"
        )
    elif isinstance(truth, float):
        remarks.append(f"truly {truth:,.15g}")
    return "; ".join(remarks)
