"""Shows the images that a program holds as a data set, for `predict` and `eval`."""

import contextlib
import dataclasses
import io
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from onchip.data.dataset import Dataset
from onchip.data.examples import Files
from onchip.data.folder import Folder
from onchip.runtime import decode, formats
from onchip.runtime.images import ENCODED, opened, path_of
from onchip.runtime.label_space import LabelSpace

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
TIFF_MODES = ("I", "I;16L", "F", "CMYK")


def listed(images: Any) -> Any:
    """An iterable of images as a list, and any other DATA as it is."""
    if getattr(images, "ndim", 0) == 1 and np.asarray(images).dtype.kind in "OU":
        return list(images)
    plain = str | list | tuple | Mapping | Image.Image | ENCODED
    if (
        isinstance(images, plain)
        or hasattr(images, "__array__")
        or not isinstance(images, Iterable)
    ):
        return images
    # An iterator may put its next image into the same array.
    return [_unchanging(image) for image in images]


def _unchanging(image: Any) -> Any:
    if isinstance(image, Image.Image) or getattr(image, "dtype", None) == np.uint8:
        with contextlib.suppress(decode.Unreadable):  # It is reported when it is read.
            return _encoded(image, "the image")
    return image.copy() if isinstance(image, np.ndarray | bytearray) else image


def as_dataset(data: Any) -> Dataset | None:
    """A data set of images that only `load` would otherwise take, or None for any other DATA."""
    images = list(data) if isinstance(data, list | tuple) else [data]
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    # Two arrays could also be images and their labels, which have one row each.
    pair = len(images) == len(arrays) == 2 and arrays[0].shape[:1] == arrays[1].shape[:1]
    pair = pair and arrays[0].ndim > arrays[1].ndim
    frames = (
        not pair and all(a.ndim in (2, 3) for a in arrays) and len({a.shape for a in arrays}) > 1
    )
    mixed = bool(arrays) and any(map(path_of, images))
    if not (frames or mixed or any(isinstance(image, ENCODED | Image.Image) for image in images)):
        return None
    folder = _MemoryFolder((), "", np.arange(len(images)).astype("S"), images)
    places = np.stack([np.zeros(len(images)), np.arange(len(images))], -1).astype(np.int32)
    files = Files([folder], places, LabelSpace.of("single").missing(len(images)))
    return Dataset(source="the images", format="images", classes=(), splits={"train": files})


@dataclasses.dataclass(frozen=True, eq=False)
class _MemoryFolder(Folder):
    """Shows images in memory as files. Pillow images and arrays are encoded without loss."""

    images: list[Any]

    def path(self, index: int) -> str:
        return path_of(self.images[index]) or f"images/{index}"

    def read(self, index: int) -> bytes:
        return _encoded(self.images[index], self.path(index))

    def open(self, index: int) -> IO[bytes]:
        return io.BytesIO(self.read(index))

    def stamp(self, index: int) -> tuple[int, int]:
        return 0, 0


def _encoded(given: Any, name: str) -> bytes:
    image = opened(given, name, decode.ANY_MODEL)
    if isinstance(image, bytes):
        return image
    assert isinstance(image, Image.Image)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = formats.orientation(image)
    if image.mode not in PNG_MODES + TIFF_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    kind = "PNG" if image.mode in PNG_MODES else "TIFF"
    image.save(buffer := io.BytesIO(), kind, compress_level=0, exif=exif)
    return buffer.getvalue()
