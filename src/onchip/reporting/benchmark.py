"""A benchmark's result as tables and sentences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onchip.core.text import duration, percent
from onchip.reporting.summary import dollars, hardware, hourly

Row = dict[str, Any]
Table = tuple[list[str], list[list[str]]]
Columns = dict[str, Callable[[Row], str]]


def format_figure(value: float | None) -> str:
    """Three digits, or the whole number."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_spread(spread: Row | None) -> str:
    if spread is None:
        return "missed"
    high = "missed" if spread["high"] is None else format_figure(spread["high"])
    ends = f" ({format_figure(spread['low'])}-{high})" if spread["low"] != spread["high"] else ""
    return format_figure(spread["median"]) + ends


def tabulate(columns: Columns, rows: Sequence[Row]) -> Table:
    """Columns in which nothing is known are left out."""
    cells = {name: [show(row) for row in rows] for name, show in columns.items()}
    first = next(iter(cells))
    kept = {name: column for name, column in cells.items() if name == first or set(column) - {"-"}}
    return list(kept), [list(line) for line in zip(*kept.values(), strict=True)]


def _device(row: Row) -> str:
    return row["platform"].upper() + (f" x {row['devices']}" if (row["devices"] or 1) > 1 else "")


def _memory(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e9:.2f} GB"


_WORK: Columns = {
    "Recipe": lambda row: row["recipe"],
    "Device": _device,
    "Input": lambda row: "x".join(map(str, row["model"]["input"])),
    "Batch": lambda row: f"{row['batch_size']:,}",
}
STEPS: Columns = _WORK | {
    "ms/step": lambda row: format_spread(row["ms_per_step"]),
    "Images/s": lambda row: format_figure(row["images_per_s"]),
    "Compile": lambda row: duration(row["compile_s"]) + "*" * row["compile_cached"],
    "Memory": lambda row: _memory(row["peak_memory_bytes"]),
    "Of peak": lambda row: percent(row["share_of_peak"]),
    "mJ/image": lambda row: format_figure(
        row["joules_per_image"] and 1000 * row["joules_per_image"]
    ),
    "$/M images": lambda row: dollars(row["usd_per_million_images"]),
    "Receipt": lambda row: row["receipt"]["verdict"],
}
TO_ACCURACY: Columns = _WORK | {
    "Target": lambda row: f"{percent(row['target_accuracy'], 2)} {row['to_target']['split']}",
    "Seeds": lambda row: f"{sum(seed['reached'] for seed in row['seeds'])} of {len(row['seeds'])}",
    "Cold s": lambda row: format_spread(row["to_target"]["cold_s"]),
    "Warm s": lambda row: format_spread(row["to_target"]["warm_s"]),
    "Cold $": lambda row: dollars(row["to_target"]["cold_usd"]),
    "Warm $": lambda row: dollars(row["to_target"]["warm_usd"]),
    "Images/s": lambda row: format_figure(row["images_per_s"]),
    "Receipt": lambda row: row["receipt"]["verdict"],
}


def table(result: Mapping[str, Any]) -> Table:
    rows = [row for row in result["results"] if row["measured"]]
    return tabulate(TO_ACCURACY if rows and rows[0]["target_accuracy"] else STEPS, rows)


def remarks(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """(heading, text) pairs for what the table leaves out, such as the trials that failed."""
    rows = result["results"]
    measured = [row for row in rows if row["measured"]]
    lines = []
    unconfirmed_last = sorted(measured, key=lambda row: row["receipt"]["verdict"] != "confirmed")
    for name, row in {hardware(row["receipt"]): row for row in unconfirmed_last}.items():
        receipt = row["receipt"]
        evidence = f"{row['recipe']}: {receipt['verdict']}. {receipt['reason']}"
        lines.append(("Ran on", f"{name}. For {evidence}"))
        lines += [("Note", note) for note in receipt["notes"] if "--device cpu" not in note]
    if any(row.get("compile_cached") for row in measured):
        lines.append(("*", "The compiled program came from the cache."))
    if price := result["price"]:
        lines.append(("Price", f"{hourly(price['usd_per_hour'])} ({price['source']})"))
    for row in rows:
        batch = f", batch {row['batch_size']:,}" if row["batch_size"] else ""
        what = f"{row['recipe'] or 'Training'} on {_device(row)}{batch}"
        for number, seed in enumerate(row.get("seeds", ()), start=1):
            if not (seed["reached"] and row["measured"]):
                lines.append((f"Seed {number}", f"{what}: {_outcome(seed)}"))
        if not row["measured"]:
            lines.append(("Not measured", f"{what}. {row['reason']}"))
    spent = f"{duration(result['elapsed_s'])} of a --budget of {duration(result['budget_s'])}"
    return [*lines, ("Result", f"{result['path']}, in {spent}")]


def _outcome(seed: Row) -> str:
    if seed["reached"]:
        return f"reached in {duration(seed['cold_s'])} cold, {duration(seed['warm_s'])} warm."
    best = f"missed, with at best {seed['accuracy']:.2%} in {seed['step']:,} steps."
    return f"{best} {seed['reason'] or ''}".strip()
