"""`report.html`, made from what a run's folder holds. Nothing here needs JAX or the data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from onchip.core.text import duration
from onchip.reporting import charts, summary
from onchip.reporting.charts import Line, chart
from onchip.reporting.confusion import Confusion
from onchip.reporting.html import render
from onchip.runs import formats
from onchip.runs.folder import RunFolder
from onchip.runs.record import PhaseRecord, RunRecord
from onchip.runs.scores import METRIC_NAMES, SPELT_OUT, format_interval, format_score, main_metric
from onchip.runtime import notes
from onchip.runtime.errors import InputError, NewerFormat

EVIDENCE, TENSORBOARD = "report.json", "tensorboard"
UNEVEN_RATIO = 10


def report_page(run: RunFolder, record: RunRecord) -> bytes:
    evidence = _evidence(run) if record["result"] else None
    shown, result = evidence or {}, record["result"]
    single = evidence is not None and "confusion" in evidence
    return render(
        "report.html",
        record=record,
        score=_headline(result) if result else None,
        classes=summary.describe_classes(record),
        result_line=summary.result_line(record),
        findings=[*summary.decision_rows(record), *summary.result_rows(record)],
        receipt=summary.receipt_rows(record),
        automation=_automation(shown.get("automation"), record),
        fixed=[
            line for line in (record["fixes"] or {}).get("lines", ()) if line["action"] != "keep"
        ],
        curves=_curves(list(run.metrics()), record["settings"]["phase"]),
        learning_curve=_learning_curve(record),
        time=_time(record["timing"] or {}),
        evidence=evidence,
        confusion=Confusion(shown["confusion"], record["classes"]) if single else None,
        scatter=charts.scatter(shown["points"], "True", "Predicted") if "points" in shown else None,
        problems=_problems(record, evidence),
        settings=list(flattened(record["settings"])),
    ).encode()


def _headline(result: Mapping[str, Any]) -> dict[str, str]:
    name, interval = main_metric(result), result["interval"]
    return {
        "name": SPELT_OUT.get(name, METRIC_NAMES[name]),
        "value": format_score(name, result[name], interval),
        "interval": format_interval(name, interval),
    }


def flattened(settings: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """(dotted name, value) for each setting that has a value."""
    listed = isinstance(settings, list | tuple)
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            yield from flattened(value, f"{name}.{key}" if name else key)
    elif listed and any(isinstance(item, Mapping) for item in settings):
        for number, item in enumerate(settings, start=1):
            yield from flattened(item, f"{name}.{number}")
    elif isinstance(settings, str):
        yield name, settings
    elif settings is not None and (settings or not listed):
        yield name, json.dumps(settings, ensure_ascii=False)


def _evidence(run: RunFolder) -> dict[str, Any] | None:
    path = run.path / EVIDENCE
    try:
        return formats.load_json(path.read_bytes(), str(path))
    except FileNotFoundError:
        return None
    except NewerFormat:
        raise
    except InputError as error:
        notes.warn(f"{error.cause} The report goes without its pictures.")
        return None


def _curves(rows: Sequence[dict[str, Any]], phases: Sequence[PhaseRecord]) -> list[Markup]:
    if not any(row["split"] == "train" for row in rows):
        return []  # Only a head was fitted.
    splits = dict.fromkeys(["train", *(row["split"] for row in rows)])

    def lines(key: str) -> list[Line]:
        chosen = (
            (split, [r for r in rows if r["split"] == split and key in r]) for split in splits
        )
        return [Line(name, [r["step"] for r in own], [r[key] for r in own]) for name, own in chosen]

    drawn = [
        chart("Loss", lines("loss"), may_log=True),
        chart("Accuracy", lines("accuracy"), lambda share: f"{100 * share:g}%"),
        chart("Mean average precision", lines("map")),
        chart("Mean absolute error", lines("mae"), from_zero=True),
        chart("Learning rate", lines("rate"), from_zero=True),
    ]
    if not any(phase.get("skipped_steps") for phase in phases):  # Those were on features.
        speed = lines("images_per_s")[:1]
        drawn.append(chart("Images a second, mean so far", speed, _short, from_zero=True))
    return [figure for figure in drawn if figure]


def _learning_curve(record: RunRecord) -> Markup:
    checked = record["cross_validation"]
    if not checked or len(points := checked["learning_curve"]) < 2:
        return Markup()
    name = main_metric(checked)
    line = Line("cross-validated", [p["images"] for p in points], [p["score"] for p in points])
    label = (lambda share: f"{100 * share:g}%") if name == "accuracy" else "{:,g}".format
    return chart(f"{METRIC_NAMES[name]} by training images", [line], label)


def _automation(points: list[list[float]] | None, record: RunRecord) -> Markup:
    if not points:
        return Markup()
    lines = [
        Line("surest first", [100 * share for share, _ in points], [error for _, error in points])
    ]
    if (decision := record.get("decision")) and decision["error"] is not None:
        lines.append(Line("this model's rule", [100 * decision["automated"]], [decision["error"]]))
    return chart(
        "Errors by share automated",
        lines,
        lambda share: f"{100 * share:g}%",
        from_zero=True,
        step_unit="%",
    )


def _short(number: float) -> str:
    size, suffix = (1e6, "M") if number >= 1e6 else (1e3, "k") if number >= 1e3 else (1, "")
    return f"{number / size:,g}{suffix}"


def _time(timing: Mapping[str, Any]) -> Markup:
    if not (total := timing.get("total_s")):
        return Markup()
    parts = ((key, name, timing.get(key, 0.0)) for key, name in summary.ACTIVITIES.items())
    return charts.bars(
        [
            charts.Bar(
                name, spent, f"{duration(spent)}, {spent / total:.0%}", marked=key == "steps_s"
            )
            for key, name, spent in parts
        ]
    )


def _problems(record: RunRecord, evidence: dict[str, Any] | None) -> list[str]:
    """What the run warned of, but for skipped files, and what its counts show."""
    warnings = (note for note in record["notes"] if note.startswith("Warning: "))
    found = [w.removeprefix("Warning: ") for w in warnings if not w.startswith("Warning: Left out")]
    if not evidence:
        return found
    if copies := evidence["also_in_train"]:
        found.append(
            f"{copies:,} of the {evidence['split']} images are also among the training images, "
            "so the result looks better than it is."
        )
    sizes = [
        pair for pair in zip(evidence["trained_on"], record["classes"], strict=True) if pair[0]
    ]
    (fewest, rare), (most, common) = min(sizes), max(sizes)
    if "confusion" in evidence and most >= UNEVEN_RATIO * fewest:
        found.append(
            f"The classes are uneven: {common} has {most:,} training images and {rare} has "
            f"{fewest:,}. Judge the model by each class's recall, not by its accuracy."
        )
    return found
