"""A run's result and receipt in words."""

import math
from collections.abc import Mapping
from typing import Any, cast

from onchip.core.text import command_line, duration, flops, format_bytes, number
from onchip.runs.record import Cost, HardwareRecord, RunRecord
from onchip.runs.scores import score_line

ACTIVITIES = {
    "startup_s": "start-up",
    "data_s": "reading data",
    "compile_s": "compiling",
    "waiting_s": "waiting for data",
    "steps_s": "steps",
    "evaluation_s": "evaluation",
    "checkpoints_s": "checkpoints",
    "saving_s": "saving",
    "reporting_s": "reporting",
}
NO_UNLABELLED = (
    "The student had no unlabelled photos, which help it most. Add --unlabelled DIR with a few "
    "thousand photos like yours."
)


def result_line(record: RunRecord) -> str:
    result = record["result"]
    if result is None:
        return f"No result yet: the run is {record['status']} at step {record['steps']:,}."
    line = f"{score_line(result)} on {result['count']:,} {result['split']} images"
    if not (record["data"]["val"] or record["data"]["test"]):
        return f"{score_line(result)} on {result['count']:,} images, by cross-validation."
    if not (steps := record["steps"]):
        return f"{line}."
    if result["step"] == steps:
        return f"{line}, after {steps:,} steps."
    if result["step"] == 0:
        return f"{line}, before fine-tuning, whose {steps:,} steps did not improve on it."
    return f"{line}, at step {result['step']:,}, the best of {steps:,}."


def short_rows(record: RunRecord, path: str) -> list[tuple[str, str]]:
    """(heading, text) pairs that end `train`, for the run in `path`."""
    rows = [("Result", result_line(record)), *decision_rows(record)]
    limit, words = _limit_and_next_command(record, path)
    rows += [("Limited by", limit)] * bool(limit)
    if receipt := record["receipt"]:
        where = (
            f"{receipt['platform'].upper()}, {receipt['device_count']} x {receipt['device_name']}"
        )
        cost = f", {dollars(usd)}" if (usd := record["cost"] and record["cost"]["usd"]) else ""
        took = duration(record["timing"]["total_s"])
        rows.append(
            ("Ran on", f"{where}, {receipt['precision']} ({receipt['verdict']}), {took}{cost}")
        )
        rows += [("Hardware", receipt["reason"])] * (receipt["verdict"] == "contradicted")
    return [*rows, ("Run", path), ("Next", command_line(["onchip", *words]))]


def _limit_and_next_command(record: RunRecord, path: str) -> tuple[str, list[str]]:
    result, checked, teacher = record["result"], record["cross_validation"], record["teacher"]
    predict = ["predict", path, "IMAGES"]
    if not result:
        return "", ["report", path]
    if record["task"] == "anomaly":
        unscored = (
            "No defects were scored, so how many it finds is unknown. Put some in test/defect."
        )
        return "" if "found" in result else unscored, [*predict, "--heatmaps", "heatmaps"]
    if teacher and "result" in teacher:
        return NO_UNLABELLED if not teacher[
            "unlabelled"
        ] else f"Its teacher, with {score_line(teacher['result'])}.", [
            "export",
            path,
            "--to",
            "bundle",
        ]
    if checked and checked["advice"]:
        return " ".join(checked["advice"]), predict
    if record["steps"] and 0 < result["step"] < record["steps"] / 2:
        return "The data: the score stopped rising before half of the steps.", predict
    return "Perhaps the training's length: --epochs or --minutes sets it." if record[
        "steps"
    ] else "", predict


def decision_rows(record: RunRecord) -> list[tuple[str, str]]:
    """(heading, text) pairs on what the run's limits do, if it has any."""
    decision, arguments = record.get("decision"), record["arguments"]
    if not decision or record["task"] == "anomaly":
        return []
    text = f"{decision['automated']:.0%} of the images; the others are referred to a person."
    if decision["error"] is not None and (limit := arguments.get("max_error")):
        text += f" {decision['error']:.1%} of these answers are wrong (limit {100 * limit:g}%)."
    for name, share in decision["missed"].items():
        text += f" {share:.1%} of {name} is missed."
    return [("Automated", " ".join([text, *decision["unmet"]]))]


def result_rows(record: RunRecord) -> list[tuple[str, str]]:
    """(heading, text) pairs that add to the result line."""
    teacher, result, rows = record["teacher"], record["result"], []
    if teacher and result and "student" in teacher:
        pairs: Any = (
            ("Teacher", teacher["result"], teacher),
            ("Student", result, teacher["student"]),
        )
        for name, scores, own in pairs:
            cost = f"{format_bytes(own['bytes'])}, {number(own['ms_per_frame'], 2)} ms a frame"
            rows.append((name, f"{score_line(scores)}, {cost}"))
        if not teacher["unlabelled"]:
            rows.append(("Advice", NO_UNLABELLED))
    if result and (checked := record["cross_validation"]):
        frozen = all(phase["inputs"] == "features" for phase in record["settings"]["phase"])
        data = record["data"]
        cut_test = checked["count"] > data["train"] + data["val"]
        if cut_test or (data["val"] and not data["test"]):
            how = f"by {checked['folds']}-fold cross-validation over {checked['count']:,} images"
            rows.append(
                (
                    "All images",
                    f"{score_line(checked)} {how}{'' if frozen else ', before fine-tuning'}.",
                )
            )
        if checked["advice"]:
            rows.append(("Advice", " ".join(checked["advice"])))
        if count := checked["suspect_count"]:
            disputed = f"Cross-validation disagrees with {count:,} of {checked['count']:,} labels."
            rows.append(("Labels", f"{disputed} `onchip review` ranks those most likely wrong."))
    return rows


def describe_classes(record: RunRecord) -> str:
    """What the model predicts."""
    names = record["classes"]
    if record["task"] == "number":
        return f"the number {names[0]!r}"
    if record["task"] == "anomaly":
        return f"{names[0]!r} or an anomaly"
    kind = "labels, several an image" if record["task"] == "multi" else "classes"
    return f"{len(names):,} {kind}"


def receipt_rows(record: RunRecord) -> list[tuple[str, str]]:
    """(heading, text) pairs; none for a run that stopped before any device had worked."""
    receipt, timing = record["receipt"], cast(Mapping[str, float], record["timing"])
    if receipt is None:
        return []
    parts = (f"{name} {timing[key]:.1f}" for key, name in ACTIVITIES.items())
    rows = [
        ("Ran on", hardware(receipt)),
        ("Hardware", f"{receipt['verdict']}. {receipt['reason']}"),
        ("Time", f"{duration(timing['total_s'])}: {', '.join(parts)}"),
    ]
    if receipt["images_per_s"] and receipt["flops_per_s"] is not None:
        speed = f"{receipt['images_per_s']:,.0f} images/s, {flops(receipt['flops_per_s'])}"
        share = receipt["share_of_peak"]
        rows.append(("Speed", speed + (f", {share:.1%} of the peak" if share is not None else "")))
    if cost := record["cost"]:
        rows.append(("Cost", cost_line(cost)))
    rows.append(("Bottleneck", receipt["bottleneck"]))
    if len(receipt["stretches"]) > 1:
        for position, stretch in enumerate(receipt["stretches"], start=1):
            steps = f"steps {stretch['first_step']:,} to {stretch['last_step']:,}"
            spent = duration(sum(cast(Mapping[str, float], stretch["seconds"]).values()))
            text = f"{steps} in {spent} on {hardware(stretch)}; {stretch['verdict']}"
            if (usd := stretch["usd_per_hour"]) is not None:
                text += f"; {hourly(usd)}"
            rows.append((f"Stretch {position}", text))
    return rows + [("Note", note) for note in receipt["notes"]]


def cost_line(cost: Cost) -> str:
    rate = f"at {hourly(cost['usd_per_hour'])} ({cost['source']})"
    if len(cost["prices"]) > 1:
        rate = f"with each stretch at its own price, the last {rate}"
    if cost["usd"] is None:
        rest = f"the rest cost {dollars(cost['priced_usd'])} {rate}"
        return f"unknown: {duration(cost['unpriced_s'])} ran without a price, and {rest}"
    return f"{dollars(cost['usd'])} {rate}"


def dollars(usd: float | None) -> str:
    """To the cent, or to three digits where a short run costs less than a dollar."""
    if usd is None:
        return "-"
    digits = 2 - math.floor(math.log10(usd)) if 0 < usd < 1 else 2
    return f"${usd:,.{min(digits, 9)}f}"


def hourly(usd: float) -> str:
    whole, _, fraction = f"{usd:,.4f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2} an hour"


def hardware(stretch: HardwareRecord) -> str:
    ids = stretch["device_ids"]
    which = ", ".join(map(str, ids)) if len(ids) <= 8 else f"{ids[0]} to {ids[-1]}"
    hosts = f" on {stretch['host_count']} hosts" if stretch["host_count"] > 1 else ""
    return (
        f"{stretch['platform'].upper()}, {len(ids)} x {stretch['device_name']}{hosts}, "
        f"device{'s' * (len(ids) > 1)} {which}, {stretch['precision']}"
    )
