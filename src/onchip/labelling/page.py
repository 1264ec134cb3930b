"""The review page: one file that opens offline. Its size does not grow past the limits below."""

import base64
import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from onchip.core.text import FORMULA
from onchip.data.examples import Arrays
from onchip.data.fixes_file import COLUMNS
from onchip.labelling.findings import Findings
from onchip.labelling.images import Images
from onchip.labelling.lists import listed
from onchip.reporting.html import UNSHOWABLE
from onchip.reporting.pictures import data_url, thumbnail
from onchip.runtime import decode, notes
from onchip.runtime.label_space import LabelSpace

LARGE_SIDE, SMALL_SIDE = 224, 88
PAGES = Path(__file__).with_name("pages")
MODULES = ("dom", "picker", "lists", "review")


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

    def describe(row: int, large: bool) -> dict[str, Any]:
        return {
            "path": images.relative_path(row),
            "split": images.locate(row)[0] if len(images.stores) > 1 else "",
            "label": space.format(images.labels[row]),
            "picture": data_url(_picture(images, row, large)),
        }

    data = listed(found.lists, images.units, images.labels, space, describe) | {
        "storageKey": storage_key,
        "columns": COLUMNS,
        "formula": FORMULA.pattern.replace(r"\Z", "$"),
        "earlier": earlier,
    }
    # A page that is opened as a file cannot import modules, so they are joined.
    modules = "".join((PAGES / f"{name}.js").read_text("utf-8") for name in MODULES)
    script = re.sub(r"^import .*\n|^export ", "", modules, flags=re.MULTILINE)
    template = jinja2.Template(
        (PAGES / "review.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(
        source=source,
        summary=summary,
        command=command,
        data=data,
        script=script,
        style=(PAGES / "style.css").read_text("utf-8"),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return UNSHOWABLE.sub(lambda character: ascii(character[0])[1:-1], page).encode()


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
