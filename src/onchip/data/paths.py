"""An image's path from the top of the data, and the image that such a path means."""

import collections
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays, Examples
from onchip.data.sources import layout
from onchip.data.sources.text import clean
from onchip.runtime.label_space import comparable

Place = tuple[str, int]
"""A split, and a row in it."""


def relative_path(examples: Examples, split: str, row: int) -> str:
    """An image's path from the top of the data, which stays true when the data is moved."""
    if isinstance(examples, Arrays):
        return f"{split}/{examples.path(row).rpartition('/')[2]}"
    folder, index = examples.locate(row)
    return "/".join((*folder.parts, folder.name(index))).encode(errors="backslashreplace").decode()


def _parts(path: str) -> list[str]:
    parts = [clean(part) for part in re.split(r"[/\\]", comparable(path))]
    return [part for part in parts if part not in ("", ".")] or [""]


class _Image(NamedTuple):
    place: Place
    path: str
    """From the top of the data."""
    parts: list[str]
    absolute_parts: list[str]


class PathIndex:
    """Finds images by a path that starts at, above or below the top of the data."""

    def __init__(self, dataset: Dataset, wanted: Sequence[str]) -> None:
        names = {_parts(path)[-1] for path in wanted}
        self._by_name = collections.defaultdict(list)
        for split, examples in dataset.splits.items():
            for row in range(len(examples)) if names else ():
                path = relative_path(examples, split, row)
                if (parts := _parts(path))[-1] in names:
                    whole = _parts(os.path.abspath(examples.path(row)))  # noqa: PTH100 (removes ..)
                    self._by_name[parts[-1]].append(_Image((split, row), path, parts, whole))

    def named(self, path: str) -> list[_Image]:
        """The images with the file name of `path`, in any folder."""
        return self._by_name[_parts(path)[-1]]

    def find(self, path: str) -> list[_Image]:
        """The images that `path` fits best."""
        wanted, images = _parts(path), self.named(path)
        return (
            [image for image in images if image.path == path]
            or [image for image in images if image.parts == wanted]
            or [image for image in images if image.absolute_parts[-len(wanted) :] == wanted]
            or [image for image in images if self._was_moved(wanted, image.parts)]
        )

    @staticmethod
    def _was_moved(wanted: list[str], parts: list[str]) -> bool:
        """Whether `wanted` is this image's path in a copy of the data, and not in another split."""
        above = wanted[: -len(parts)]
        return wanted[-len(parts) :] == parts and not (above and layout.split_named(above[-1]))
