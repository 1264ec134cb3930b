"""A comparison as a table, Markdown, CSV and a page. Users' text stays text in each."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from markupsafe import Markup

from onchip.core.text import duration, percent, to_csv
from onchip.reporting import html
from onchip.reporting.benchmark import Columns, Row, Table, format_figure, format_spread, tabulate
from onchip.reporting.charts import Bar, bars
from onchip.reporting.summary import dollars
from onchip.runs.scores import METRIC_NAMES, format_interval, format_score
from onchip.runtime.notes import printable

TEXT_COLUMNS = 2
"""The first columns hold names, and are set to the left."""

_DEVICE_FILLER = re.compile(r"^TPU |\((R|TM)\)| (CPU|Processor)\b| @ [0-9.]+GHz")
# What could start emphasis, a link, a tag, mathematics, a mention or the next cell.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#@]|:(?=//|\w+:)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )", re.I)


def _device(row: Row) -> str:
    count = f"{row['device_count']} x " * (row["device_count"] > 1)
    return f"{row['platform'].upper()}: {count}{_DEVICE_FILLER.sub('', row['device'])}"


def _to_target(show: Callable[[Row], str]) -> Callable[[Row], str]:
    return lambda row: show(row["to_target"]) if row["to_target"] else "-"


def _score(metric: str) -> Callable[[Row], str]:
    def show(row: Row) -> str:
        if not (score := row["score"]) or score["metric"] != metric:
            return "-"
        interval = score["interval"]
        ends = f" ({format_interval(metric, interval)})" if interval else ""
        return format_score(metric, score["value"], interval) + ends

    return show


COLUMNS: Columns = {
    "Name": lambda row: row["name"],
    "Ran on": _device,
    "Precision": lambda row: row["precision"],
    "Batch": lambda row: f"{row['batch_size']:,}",
    "Speed-up": lambda row: (
        "-" if row["speed_up"] is None else f"{format_figure(row['speed_up'])}x"
    ),
    "Target": _to_target(lambda timed: percent(timed["accuracy"], 2)),
    "Cold s": _to_target(lambda timed: format_spread(timed["cold_s"])),
    "Warm s": _to_target(lambda timed: format_spread(timed["warm_s"])),
    "$ to target": _to_target(lambda timed: dollars(timed["usd"])),
    "Images/s": lambda row: format_spread(row["images_per_s"]) if row["images_per_s"] else "-",
    "$/M images": lambda row: dollars(row["usd_per_million_images"]),
    **{
        f"{name.replace('accuracy', 'Accuracy')} (95% interval)": _score(metric)
        for metric, name in METRIC_NAMES.items()
    },
    "Time": lambda row: "-" if row["total_s"] is None else duration(row["total_s"]),
    "Cost": lambda row: dollars(row["total_usd"]),
    "Receipt": lambda row: row["receipt"],
}


def table(group: Row) -> Table:
    in_title = "Target" if group["target_accuracy"] else None
    return tabulate({name: COLUMNS[name] for name in COLUMNS if name != in_title}, group["rows"])


def split_to_width(header: list[str], rows: list[list[str]], width: int) -> Iterator[Table]:
    """The table in parts that fit a terminal, each of which starts with the names."""
    widths = [2 + max(map(len, column)) for column in zip(header, *rows, strict=True)]
    parts = [list(range(TEXT_COLUMNS))]
    for column in range(TEXT_COLUMNS, len(header)):
        full = sum(widths[i] for i in (*parts[-1], column)) > width + 2
        if full and len(parts[-1]) > TEXT_COLUMNS:
            parts.append(list(range(TEXT_COLUMNS)))
        parts[-1].append(column)
    for part in parts:
        yield [header[i] for i in part], [[row[i] for i in part] for row in rows]


def markdown(comparison: Row) -> bytes:
    groups = comparison["groups"]
    blocks = [f"**{_escape(comparison['verdict'])}**"]
    for group in groups:
        header, rows = table(group)
        rule = ["---" if i < TEXT_COLUMNS else "---:" for i in range(len(header))]
        lines = [map(_escape, header), rule, *(map(_escape, row) for row in rows)]
        blocks += [
            f"## {_escape(group['title'])}",
            _escape(group["verdict"]) * (len(groups) > 1),
            "\n".join(f"| {' | '.join(line)} |" for line in lines),
            _bullets(group["warnings"]),
        ]
    if comparison["scores"]:
        blocks += ["## Scores", _bullets([test["verdict"] for test in comparison["scores"]])]
    if comparison["notes"]:
        blocks += ["## Notes", _bullets(comparison["notes"])]
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _escape(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(" ".join(text.split())))


def csv(comparison: Row) -> bytes:
    """One line a row, with plain numbers. An unknown figure is an empty cell."""
    lines = [_flat(group, row) for group in comparison["groups"] for row in group["rows"]]
    return to_csv(list(lines[0]), [list(line.values()) for line in lines])


def _flat(group: Row, row: Row) -> Row:
    def ends(name: str, spread: Row | None) -> Row:
        keys = {name: "median", f"{name}_low": "low", f"{name}_high": "high"}
        return {column: spread and spread[key] for column, key in keys.items()}

    def own(keys: str) -> Row:
        return {key: row[key] for key in keys.split()}

    score = row["score"] or {}
    timed = row["to_target"] or dict.fromkeys(("accuracy", "cold_s", "warm_s", "usd"))
    return {
        **own("recipe name platform device device_count precision batch_size receipt"),
        **ends("images_per_s", row["images_per_s"]),
        **own("speed_up usd_per_hour usd_per_million_images"),
        "target_accuracy": timed["accuracy"],
        **ends("cold_s", timed["cold_s"]),
        **ends("warm_s", timed["warm_s"]),
        "usd_to_target": timed["usd"],
        **own("accuracy total_s total_usd"),
        "fastest": row["label"] == group["fastest"],
        "cheapest": row["label"] == group["cheapest"],
        "not_the_same": "; ".join(group["differences"]),
        "metric": score.get("metric"),
        "score": score.get("value"),
        **{f"score_{end}": (score.get("interval") or {}).get(end) for end in ("low", "high")},
    }


def page(comparison: Row) -> bytes:
    groups = [g | {"table": table(g), "charts": list(_charts(g))} for g in comparison["groups"]]
    values = comparison | {"groups": groups, "text_columns": TEXT_COLUMNS}
    return html.render("compare.html", **values).encode()


def _charts(group: Row) -> Iterator[tuple[str, Markup]]:
    rows, target = group["rows"], group["target_accuracy"]
    if target:
        title, unit = f"Seconds to {target:.2%}, cold (less is better)", f"to {target:.2%}"
        speeds = [row["to_target"]["cold_s"] for row in rows]
        costs = [row["to_target"]["usd"] for row in rows]
    else:
        title, unit = "Images a second (more is better)", "for a million images"
        speeds = [row["images_per_s"] for row in rows]
        costs = [row["usd_per_million_images"] for row in rows]
    missing = "missed" if target else "unknown"
    timed, priced = [], []
    for row, speed, usd in zip(rows, speeds, costs, strict=True):
        label, median = row["label"], speed and speed["median"]
        text = format_figure(median) if speed else missing
        timed.append(Bar(label, median, text, _whisker(speed), label == group["fastest"]))
        text = dollars(usd) if usd is not None else "no price" if speed else missing
        priced.append(Bar(label, usd, text, marked=label == group["cheapest"]))
    yield title, bars(timed)
    if any(usd is not None for usd in costs):
        yield f"Dollars {unit} (less is better)", bars(priced)


def _whisker(spread: dict[str, Any] | None) -> tuple[float, float] | None:
    return None if spread is None else (spread["low"], spread["high"] or spread["median"])
