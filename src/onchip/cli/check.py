"""`onchip check`."""

import collections
import re
from typing import Annotated

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_table

TABLE_CLASSES = 40
LISTED, EXAMPLES = 10, 3
"""More problems of a kind than the first are grouped, with this many examples of each group."""
HEADINGS = {
    "too_few_classes": "Too few classes",
    "missing_class": "Classes missing from a split",
    "imbalance": "Imbalance",
    "unreadable": "Unreadable, and left out of training",
    "blank": "Almost blank",
    "several_frames": "With several frames",
    "missing": "Listed but not found",
    "ambiguous": "Listed under a name that several images have, and left out of training",
    "unlabelled": "Without a label, and left out of training",
    "conflict": "With two labels, and left out of training",
    "duplicate_across_classes": "Duplicates across classes: one of the labels is wrong",
    "duplicate_across_splits": "Copies or groups across splits, which training leaves out",
}


def check(
    data: common.DataArgument,
    classes: common.ClassesOption = None,
    task: common.TaskOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    group_by: common.GroupByOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 2 if there is a problem.")
    ] = False,
    cache: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where downloads and unpacked archives are kept."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="List every problem.")] = False,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Report how the data is read, its counts, unreadable files and duplicates."""
    settings = {
        name: value
        for name, value in locals().items()
        if name not in ("verbose", "as_json", "debug")
    }
    common.run_command(
        lambda: onchip.check(**settings),
        lambda result: _show(result, verbose),
        as_json=as_json,
        debug=debug,
    )


def _show(result: Result, verbose: bool) -> None:
    images, classes = sum(result["images"].values()), len(result["classes"])
    kinds = {
        "single": f", {classes:,} classes",
        "multi": f", {classes:,} labels",
    }
    kind = kinds.get(result["task"], "")
    echo(f"{result['source']} ({result['data_format']}): {images:,} images{kind}")
    for line in result["reading"]:
        echo(f"  {line}")
    echo()
    if result.get("values"):
        _show_values(result)
    elif result["counts"]:
        _show_counts(result)
    for split, count in result["unlabelled"].items():
        echo(f"Without labels: {count:,} in {split}")
    if result["repeats"]:
        echo(f"Repeats within a split and class: {result['repeats']:,}")
    _show_problems(result["problems"], verbose)


def _show_counts(result: Result) -> None:
    counts, names = result["counts"], result["classes"]
    if len(names) > TABLE_CLASSES:
        echo(f"The {TABLE_CLASSES} smallest classes; --json has all.")
        names = sorted(names, key=next(iter(counts.values())).get)[:TABLE_CLASSES]
    rows = [(name, *(row[name] for row in counts.values())) for name in names]
    if "without_labels" in result:
        rows.append(("(none)", *result["without_labels"].values()))
    rows.append(("all", *(result["images"][split] for split in counts)))
    heading = "label" if result["task"] == "multi" else "class"
    echo_table((heading, *counts), [(name, *(f"{n:,}" for n in row)) for name, *row in rows])


def _show_values(result: Result) -> None:
    values = result["values"]
    rows = [
        (split, f"{result['images'][split]:,}", *(f"{value:,.15g}" for value in summary.values()))
        for split, summary in values.items()
    ]
    echo_table((result["classes"][0], "images", *next(iter(values.values()))), rows)


def _show_problems(problems: list[Result], verbose: bool) -> None:
    by_kind = collections.defaultdict(list)
    for problem in problems:
        by_kind[problem["kind"]].append(problem)
    for kind, found in by_kind.items():
        echo(f"\n{HEADINGS[kind]} ({len(found):,})")
        _show_kind(found, everything=verbose)
    if not problems:
        echo("\nNo problems found.")


def _show_kind(problems: list[Result], everything: bool) -> None:
    """Problems are alike if their messages differ only in paths and numbers."""
    alike = collections.defaultdict(list)
    for problem in problems:
        alike[re.sub(r"\S*[\d/\\]\S*|\S+\.\w+", "", problem["message"])].append(problem)
    whole = everything or len(problems) <= LISTED
    groups = [problems] if whole else sorted(alike.values(), key=len, reverse=True)
    for group in groups[:LISTED]:
        shown = group if whole or len(group) == EXAMPLES + 1 else group[:EXAMPLES]
        for problem in shown:
            echo(f"  {problem['path']}: {problem['message']}")
        if len(shown) < len(group):
            echo(f"  ... and {len(group) - len(shown):,} more like these (--verbose lists all)")
    if others := sum(map(len, groups[LISTED:])):
        echo(f"  ... and {others:,} others (--verbose lists all)")
