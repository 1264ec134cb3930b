"""The CSV file of corrections and new labels that `review` and `label` save."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onchip.core.text import FORMULA
from onchip.data.sources import tree
from onchip.data.sources.text import read_text, rows_of
from onchip.runtime.errors import InputError, suggest

COLUMNS = ("path", "action", "label", "was")
ACTIONS = {"keep": "kept", "relabel": "relabelled", "drop": "dropped"}


class Line(NamedTuple):
    where: str
    path: str
    action: str
    label: str
    was: str


def read_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    """The lines of the fixes file at `path`, which has this `encoding`, with their form checked."""
    rows = iter(rows_of(read_text(tree.single(path), 0, encoding), str(path)))
    headings = ([cell.casefold() for cell in cells] for _, cells in rows)
    header = next((cells for cells in headings if {"path", "action"} <= set(cells)), None)
    if header is None or any(header.count(name) > 1 for name in COLUMNS):
        raise InputError(
            f"{path} has no header with the columns path and action, once each.",
            "Give the CSV file that the page of `onchip review` or `onchip label` saves.",
        )
    for number, cells in rows:
        if [cell.casefold() for cell in cells] == header:  # Two files were joined.
            continue
        where, by_name = f"Line {number} of {path}", dict(zip(header, cells, strict=False))
        if len(cells) > len(header):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header has {len(header)}.",
                "Put quotation marks around a cell that holds the separator.",
            )
        file, action, label, was = (_unescaped(by_name.get(name, "")) for name in COLUMNS)
        if action.casefold() not in ACTIONS:
            raise InputError(f"{where} has the action {action!r}.", suggest(action, ACTIONS))
        if not file:
            raise InputError(f"{where} has no path.", "Fill it in, or delete the line.")
        if action.casefold() == "relabel" and "label" not in header:
            raise InputError(f"{where} says relabel, but no column is named label.", "Add one.")
        yield Line(where, file, action.casefold(), label, was)


def _unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell as a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell
