"""A run's result and receipt in words."""

import math
from typing import Any

from onchip.reporting.text import duration, flops
from onchip.runs.folder import Record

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


def result_line(record: Record) -> str:
    result = record["result"]
    if result is None:
        return f"No result yet: the run is {record['status']} at step {record['steps']:,}."
    steps = f"after {record['steps']:,} steps"
    if result["step"] != record["steps"]:
        steps = f"at the best of {record['steps']:,} steps, {result['step']:,}"
    return (
        f"{result['accuracy']:.2%} accuracy on {result['count']:,} {result['split']} images "
        f"(loss {result['loss']:.4f}), {steps}"
    )


def receipt_rows(record: Record) -> list[tuple[str, str]]:
    """(heading, text) pairs; none for a run that stopped before any device had worked."""
    receipt, timing = record["receipt"], record["timing"]
    if receipt is None:
        return []
    parts = (f"{name} {timing[key]:.1f}" for key, name in ACTIVITIES.items())
    rows = [
        ("Ran on", hardware(receipt)),
        ("Verdict", f"{receipt['verdict']}. {receipt['reason']}"),
        ("Time", f"{duration(timing['total_s'])}: {', '.join(parts)}"),
    ]
    if receipt["images_per_s"]:
        speed = f"{receipt['images_per_s']:,.0f} images/s, {flops(receipt['flops_per_s'])}"
        share = receipt["share_of_peak"]
        rows.append(("Speed", speed + (f", {share:.1%} of the peak" if share is not None else "")))
    if cost := record.get("cost"):
        rows.append(("Cost", cost_line(cost)))
    rows.append(("Bottleneck", receipt["bottleneck"]))
    if len(receipt["stretches"]) > 1:
        for number, stretch in enumerate(receipt["stretches"], start=1):
            steps = f"steps {stretch['first_step']:,} to {stretch['last_step']:,}"
            spent = duration(sum(stretch["seconds"].values()))
            text = f"{steps} in {spent} on {hardware(stretch)}; {stretch['verdict']}"
            if (usd := stretch.get("usd_per_hour")) is not None:
                text += f"; {hourly(usd)}"
            rows.append((f"Stretch {number}", text))
    return rows + [("Note", note) for note in receipt["notes"]]


def cost_line(cost: dict[str, Any]) -> str:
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


def hardware(stretch: dict[str, Any]) -> str:
    ids = stretch["device_ids"]
    which = ", ".join(map(str, ids)) if len(ids) <= 8 else f"{ids[0]} to {ids[-1]}"
    hosts = f" on {stretch['host_count']} hosts" if stretch["host_count"] > 1 else ""
    return (
        f"{stretch['platform'].upper()}, {len(ids)} x {stretch['device_name']}{hosts}, "
        f"device{'s' * (len(ids) > 1)} {which}, {stretch['precision']}"
    )
