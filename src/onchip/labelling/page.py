"""The review page: one file that opens offline. Its size does not grow past the limits below."""

import base64
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from onchip.core.text import FORMULA
from onchip.data.examples import Arrays
from onchip.data.fixes import COLUMNS
from onchip.features.neighbours import nearest
from onchip.labelling.findings import Findings
from onchip.labelling.images import Images
from onchip.reporting.html import UNSHOWABLE
from onchip.reporting.pictures import data_url, thumbnail
from onchip.runtime import decode, notes
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.threads import in_parallel

MAX_SUSPECTS, MAX_OUTLIERS, MAX_GROUPS, MAX_IN_GROUP = 500, 100, 100, 8
LARGE_SIDE, SMALL_SIDE = 224, 88
SIMILAR = 3
"""How many similar images are shown for each of a suspect's two labels."""
TEMPLATES = Path(__file__).with_name("templates")

Similar = list[tuple[str, list[int]]]
"""Sets of rows, each under a heading."""


def review_page(
    images: Images,
    found: Findings,
    space: LabelSpace,
    *,
    source: str,
    storage_key: str,
    summary: list[str],
    command: str,
    earlier: list[dict[str, str]],
) -> bytes:
    """Draw the page.

    Args:
        images: The reviewed images.
        found: What to show of them.
        space: Writes their labels.
        source: The data's name.
        storage_key: Under which the browser keeps the choices.
        summary: Sentences for the top of the page.
        command: The command that trains with the saved file.
        earlier: The lines of a fixes file, which the saved file repeats.

    Returns:
        The page, in UTF-8.
    """
    suspects, outliers = found.suspects.rows[:MAX_SUSPECTS], found.outliers[:MAX_OUTLIERS]
    groups = [group[:MAX_IN_GROUP].tolist() for group in found.duplicates[:MAX_GROUPS]]
    beside_suspects = _similar_to_suspects(images, found, space)
    beside_outliers = _most_similar(images, outliers)
    large = {*suspects.tolist(), *outliers.tolist(), *(row for group in groups for row in group)}
    small = {row for sets in beside_suspects + beside_outliers for _, rows in sets for row in rows}
    shown = np.array(sorted(large | small), int)

    def describe(row: int) -> dict[str, Any]:
        label = images.labels[row]
        return {
            "path": images.relative_path(row),
            "split": images.locate(row)[0],
            "label": space.format(label),
            "picture": data_url(_picture(images, row, row in large)),
        }

    data = {
        "task": space.task,
        "classes": space.names,
        "storageKey": storage_key,
        "columns": COLUMNS,
        "formula": FORMULA.pattern.replace(r"\Z", "$"),
        "earlier": earlier,
        "showSplits": len(images.stores) > 1,
        "images": dict(zip(shown.tolist(), in_parallel(describe, shown), strict=True)),
        "suspects": [
            {"row": row, "suggested": space.format(label), "score": score, "similar": similar}
            for row, label, score, similar in zip(
                suspects.tolist(), *found.suspects[1:], beside_suspects, strict=False
            )
        ],
        "outliers": [
            {"row": row, "similar": similar}
            for row, similar in zip(outliers.tolist(), beside_outliers, strict=True)
        ],
        "duplicates": [
            {"rows": rows, "size": len(whole)}
            for rows, whole in zip(groups, found.duplicates, strict=False)
        ],
        "totals": {
            "suspects": len(found.suspects.rows),
            "outliers": len(found.outliers),
            "duplicates": len(found.duplicates),
        },
    }
    script = (TEMPLATES / "review.js").read_text("utf-8")
    template = jinja2.Template(
        (TEMPLATES / "review.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(
        source=source,
        summary=summary,
        command=command,
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return UNSHOWABLE.sub(lambda character: ascii(character[0])[1:-1], page).encode()


def _most_similar(images: Images, rows: np.ndarray) -> list[Similar]:
    found = nearest(images.units, rows, np.arange(len(images.units)), 2 * SIMILAR)
    return [
        [("Most similar", near[np.isfinite(far)].tolist())]
        for near, far in zip(*found, strict=True)
    ]


def _similar_to_suspects(images: Images, found: Findings, space: LabelSpace) -> list[Similar]:
    """With one label an image: the nearest images of its class, and of the suggested one."""
    rows, labels = found.suspects.rows[:MAX_SUSPECTS], images.labels
    if not space.exclusive:
        return _most_similar(images, rows)
    trusted = np.ones(len(labels), bool)
    trusted[found.suspects.rows] = False
    similar: list[Similar] = [[] for _ in rows]
    for wanted in (labels[rows], found.suspects.suggested[:MAX_SUSPECTS]):
        for label in np.unique(wanted):
            asking, among = np.flatnonzero(wanted == label), (labels == label) & trusted
            among = among if among.any() else labels == label
            closest = nearest(images.units, rows[asking], np.flatnonzero(among), SIMILAR)
            for position, near, far in zip(asking, *closest, strict=True):
                similar[position].append((space.format(label), near[np.isfinite(far)].tolist()))
    return similar


def _picture(images: Images, row: int, large: bool) -> Image.Image:
    """An image to decide on is shown whole. The others are shown as the model saw them."""
    _, store, row = images.locate(row)
    side, examples = LARGE_SIDE if large else SMALL_SIDE, store.examples
    if isinstance(examples, Arrays):
        return thumbnail(examples.pixels[store.rows[row]], side)
    if large:
        try:
            size = dataclasses.replace(images.preprocess, height=side, width=side, channels=3)
            whole = decode.picture_of(examples.read(store.rows[row]), size).image
            return thumbnail(np.atleast_3d(np.asarray(whole)), side)
        except decode.Unreadable as why:
            notes.warn(f"The page shows a cached copy of {store.path(row)}, because {why}.")
    return thumbnail(store.read(np.array([row])).pixels[0], side)
