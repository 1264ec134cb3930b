"""A picture of predictions: each image with its file name and answer, the wrong ones marked."""

import bisect
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path
from PIL import Image, ImageDraw

from onchip.core.files import replacing
from onchip.reporting.html import UNSHOWABLE
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
PER_PAGE = 1024
SIDE, CELL_WIDTH, CELL_HEIGHT, DPI = 128, 148, 192, 100
MARGIN = (CELL_WIDTH - SIDE) // 2
WRONG, UNKNOWN, SOFT = "#c1121f", "#975d00", "#5d6779"
LINE_HEIGHT, TEXT_WIDTH = 14, 136
ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
# For scripts that Matplotlib's own font lacks; whichever of them are installed.
FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
)


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(f"Cannot draw {path}.", f"End its name in one of: .{', .'.join(FORMATS)}.")


class Cell(NamedTuple):
    tile: Image.Image
    lines: list[tuple[str, str]]
    """The caption's text and colour."""
    wrong: bool


class GridWriter:
    """Draws predictions as they come. Past 1,024, further pages go to NAME-2, NAME-3, ...

    Args:
        path: The first page.
        describe: Gives a prediction's answer in a few words.
    """

    def __init__(self, path: Path, describe: Callable[[Mapping[str, Any]], str]) -> None:
        self.path, self._describe = path, describe
        self._cells: list[Cell] = []
        self._pages: list[Path] = []
        self._glyphs_missing = False

    def add(self, prediction: Mapping[str, Any], pixels: np.ndarray) -> None:
        when = f"{prediction['time']:.2f} s, " if "time" in prediction else ""
        lines = [
            (when + PurePath(prediction["path"]).name, SOFT),
            (self._describe(prediction), "black"),
        ]
        wrong, truth = prediction["correct"] is False, prediction["truth"]
        if wrong:
            truth = (", ".join(truth) or "no label") if isinstance(truth, list) else truth
            lines.append((f"\N{BALLOT X} truly {truth}", WRONG))
        elif prediction["unknown"]:
            lines.append(("unknown", UNKNOWN))
        elif isinstance(truth, float):
            lines.append((f"truly {truth:g}", SOFT))
        self._cells.append(Cell(_tile(pixels), lines, wrong))
        if len(self._cells) == PER_PAGE:
            self._flush()

    def finish(self) -> list[Path]:
        """Draw the last page, and return all pages."""
        if self._cells:
            self._flush()
        if self._glyphs_missing:
            note("No installed font has all the letters of the names. Install Noto Sans for them.")
        return self._pages

    def _flush(self) -> None:
        path, number = self.path, len(self._pages) + 1
        self._pages.append(path if number == 1 else path.with_stem(f"{path.stem}-{number}"))
        with warnings.catch_warnings(record=True) as caught, replacing(self._pages[-1]) as scratch:
            warnings.simplefilter("always")
            _page(scratch, path.suffix.lower(), self._cells)
        self._glyphs_missing |= any("Glyph" in str(warning.message) for warning in caught)
        self._cells = []


def _page(path: Path, suffix: str, cells: Sequence[Cell]) -> None:
    columns = math.ceil(math.sqrt(len(cells)))
    width, height = columns * CELL_WIDTH, math.ceil(len(cells) / columns) * CELL_HEIGHT
    corners = [
        (index % columns * CELL_WIDTH + MARGIN, index // columns * CELL_HEIGHT + MARGIN)
        for index in range(len(cells))
    ]
    figure = Figure((width / DPI, height / DPI), dpi=DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    for cell, (x, y) in zip(cells, corners, strict=True):
        for number, (text, colour) in enumerate(cell.lines):
            style = {"fontproperties": _font(), "color": colour}
            place = x + SIDE / 2, y + SIDE + 2 + (number + 1) * LINE_HEIGHT
            axes.text(*place, _short(text), style, ha="center", parse_math=False)
    # The images are pasted into one, since an axes for each takes minutes for a thousand. Raster
    # formats bypass Matplotlib for them, because it would resample them as floats.
    vector = suffix in (".pdf", ".svg")
    sheet = Image.new("RGB", (width, height), "white") if vector else _rendered(figure)
    for (tile, _, wrong), (x, y) in zip(cells, corners, strict=True):
        if wrong:
            frame = x - 3, y - 3, x + SIDE + 2, y + SIDE + 2
            ImageDraw.Draw(sheet).rectangle(frame, outline=WRONG, width=3)
        sheet.paste(tile, (x + (SIDE - tile.width) // 2, y + (SIDE - tile.height) // 2))
    if vector:
        axes.imshow(np.asarray(sheet), extent=(0, width, height, 0), interpolation="none")
        figure.savefig(path, format=suffix[1:])
    else:
        sheet.save(path, Image.registered_extensions()[suffix], quality=90, compress_level=3)


def _rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


@functools.cache
def _font() -> font_manager.FontProperties:
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(font for font in FALLBACK_FONTS if font in installed)]
    return font_manager.FontProperties(family=fonts, size=8)


def _tile(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    scale = SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC)


def _short(text: str) -> str:
    """`text` on one line of a cell. Its middle is cut, since file names often differ at the end."""
    text = UNSHOWABLE.sub("\N{REPLACEMENT CHARACTER}", " ".join(text.split()))
    if sum(map(_width, text)) <= TEXT_WIDTH:
        return text
    half = (TEXT_WIDTH - _width(ELLIPSIS)) / 2
    head, tail = (
        bisect.bisect(list(itertools.accumulate(map(_width, letters))), half)
        for letters in (text, text[::-1])
    )
    return text[:head] + ELLIPSIS + text[len(text) - tail :]


@functools.cache
def _width(letter: str) -> float:
    points = text_to_path.get_text_width_height_descent(letter, _font(), False)[0]
    return points * DPI / 72
