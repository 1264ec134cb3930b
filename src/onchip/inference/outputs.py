"""The files that `predict` writes as it goes: a CSV table, sorted copies and heat maps."""

import codecs
import contextlib
import io
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onchip.core.files import replacing
from onchip.core.text import to_csv
from onchip.data.examples import Arrays, Examples, content_id
from onchip.data.sources.layout import SORTED_LIST
from onchip.runtime import decode, heatmaps
from onchip.runtime.errors import OnchipError
from onchip.runtime.images import Input
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.prediction import Prediction
from onchip.runtime.predictor import Predictor

UNKNOWN_FOLDER, REFER_FOLDER = "unknown", "refer"
LIST_HEADING = "# A model sorted these images. Delete this file once you have checked them.\n"
MAX_NAME_BYTES = 200
# What some file system refuses, or reads as a path, a device or a hidden file.
UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[. ]|[. ]\Z'
    r"|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z))",
    re.IGNORECASE,
)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write, which by itself names no file."""
    try:
        yield
    except OSError as error:
        raise OnchipError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Free some disk space, or choose another place.",
        ) from None


class CsvWriter:
    """Writes a row for each prediction. `path` changes only in `finish`, and then at once.

    Args:
        path: The table.
        space: The model's labels, which decide the columns.
        top: How many classes each prediction's `top` has, if the user asked for more than one.
        times: Whether to end with a column for the times of videos' frames.
    """

    def __init__(self, path: Path, space: LabelSpace, top: int, times: bool) -> None:
        self.path, self._space, self._ascii = path, space, True
        self._last = ["time"] * times + ["refer"] * space.refers
        self._ranks = range(1, top + 1) if top > 1 else range(0)
        ranked = [f"{key}_{rank}" for rank in self._ranks for key in ("label", "confidence")]
        self._header = ["path", *space.columns, "unknown", *ranked, *self._last]
        with writing(path):
            self._rows = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

    def add(self, predictions: list[Prediction]) -> None:
        first, *others = (self._cells(prediction) for prediction in predictions)
        lines = to_csv(first, others).removeprefix(codecs.BOM_UTF8)
        self._ascii &= lines.isascii()
        with writing(self.path):
            self._rows.write(lines)

    def finish(self) -> None:
        with writing(self.path), replacing(self.path) as scratch, scratch.open("wb") as table:
            # Only now is it known whether Excel needs a byte order mark.
            table.write((b"" if self._ascii else codecs.BOM_UTF8) + to_csv(self._header, []))
            self._rows.seek(0)
            shutil.copyfileobj(self._rows, table)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It flushes rows that are no longer needed.
            self._rows.close()

    def _cells(self, prediction: Mapping[str, Any]) -> list[Any]:
        top = prediction["top"][: len(self._ranks)]
        ranked = [entry[key] for entry in top for key in ("label", "confidence")]
        ranked += [None] * (2 * len(self._ranks) - len(ranked))
        answer, last = self._space.cells(prediction), map(prediction.get, self._last)
        return [prediction["path"], *answer, prediction["unknown"], *ranked, *last]


class Sorter:
    """Copies images into a folder for each class. It never moves or overwrites a file.

    Args:
        root: Where the folders go.
        space: The model's labels, which name the folders for a prediction.
    """

    def __init__(self, root: Path, space: LabelSpace) -> None:
        self.root, self._space = root, space
        self.counts: dict[str, int] = {}
        """How many of the images each folder holds."""
        self._folders: dict[str, str] = {}
        self._taken = {SORTED_LIST}
        # In the model's order, so that a class gets the same folder whatever the images are.
        for label in space.classes:
            self._folder_for(label.name)
        self._unknown = self._unused(UNKNOWN_FOLDER)
        self._refer = self._unused(REFER_FOLDER)

    def add(self, prediction: Prediction, name: str, content: bytes) -> None:
        folders = [self._folder_for(label) for label in self._space.folders(prediction)]
        folders = [self._refer] if prediction.get("refer") else folders
        for folder in [self._unknown] if prediction["unknown"] else folders:
            with writing(self.root / folder / name):
                copy, is_new = _copy(content, self.root / folder / name)
                if is_new:
                    self._list(f"{folder}/{copy.name}")
            self.counts[folder] = self.counts.get(folder, 0) + 1

    def _list(self, copy: str) -> None:
        """Record that a model placed `copy`, so that its folder is not later read as its label."""
        with (self.root / SORTED_LIST).open("a", encoding="utf-8") as listing:
            print(LIST_HEADING * (not listing.tell()) + copy, file=listing)

    def _folder_for(self, label: str) -> str:
        if label not in self._folders:
            self._folders[label] = self._unused(safe_name(label))
        return self._folders[label]

    def _unused(self, wanted: str) -> str:
        """Take a name that differs from all others, also where upper and lower case are alike."""
        name, number = wanted, 1
        while name.casefold() in self._taken:
            number += 1
            name = f"{wanted}-{number}"
        self._taken.add(name.casefold())
        return name


def write_heatmap(
    folder: Path, model: Predictor, pixels: np.ndarray, name: str, content: bytes
) -> Path:
    """Draw an image's heat map over it, and save that without overwriting any file.

    Args:
        folder: Where to.
        model: Gives the map.
        pixels: The image as its input.
        name: Of the image's file.
        content: That file.

    Returns:
        The JPEG file.
    """
    drawn = heatmaps.as_jpeg(content, model.heatmap(pixels), model.preprocess)
    with writing(path := folder / f"{Path(name).stem}.jpg"):
        return _copy(drawn, path)[0]


def safe_name(text: str) -> str:
    """`text` as the name of one file or folder, on any system."""
    encoded = unicodedata.normalize("NFC", text).encode("utf-8", "replace")
    return UNSAFE.sub("_", encoded[:MAX_NAME_BYTES].decode("utf-8", "ignore")) or "_"


def frame_as_file(image: Input) -> tuple[str, bytes]:
    """The name and the bytes of a JPEG file of a video's frame."""
    assert image.frame and image.path
    image.frame.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=95)
    return f"{safe_name(Path(image.path).stem)}-{image.time:09.3f}s.jpg", buffer.getvalue()


def as_file(examples: Examples, row: int) -> tuple[str, bytes]:
    """An image's file name and bytes. One from an array becomes a PNG."""
    if isinstance(examples, Arrays):
        pixels, buffer = examples.pixels[row], io.BytesIO()
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(buffer, "PNG")
        content = buffer.getvalue()
    else:
        content = examples.read(row)
    source = Path(examples.path(row))
    if re.fullmatch(r"\.[A-Za-z0-9]{1,5}", source.suffix):
        return safe_name(source.stem) + source.suffix, content
    return f"{safe_name(source.name)}.{str(decode.opened(content).format).lower()}", content


def _copy(content: bytes, path: Path) -> tuple[Path, bool]:
    """Write a new file, unless it is there. If another has its name, add a hash of the content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            file = path.open("xb")
        except FileExistsError:
            same_size = path.is_file() and path.stat().st_size == len(content)
            if same_size and path.read_bytes() == content:
                return path, False  # From an earlier call, or a duplicate.
            path = path.with_stem(f"{path.stem}-{content_id(content) % 16**8:08x}")
            continue
        try:
            with file:
                file.write(content)
        except BaseException:
            path.unlink()
            raise
        return path, True
