"""Images that Pillow cannot hold, with deep pixels or many bands, and the limits on all images."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from . import deep

MAX_PIXELS = 150_000_000
MAX_DECODED_BYTES = 1_000_000_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"
TOO_MANY_BYTES = f"it decodes to more than the limit of {MAX_DECODED_BYTES:,} bytes"
RGB = (1, 2, 3)


class Unreadable(Exception):
    """A file holds no usable image. The message says why."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Raster:
    """The header of an image, and the function that decodes it. Bands are numbered from 1."""

    format: str | None = None
    width: int
    height: int
    count: int
    """The number of bands, with alpha. Pages count as bands."""
    default_bands: tuple[int, ...] | None
    """The bands to show if none are chosen. None if the file does not say."""
    alpha: int | None = None
    premultiplied: bool = False
    read: Callable[[Sequence[int]], np.ndarray]
    """Decodes some bands to (height, width, bands). uint8 needs no scaling; other types do."""
    decoded_bytes: int
    no_data: float | None = None
    inverted: bool = False
    """The lowest value is white."""
    orientation: int = 1
    profile: bytes | None = None
    is_stack: bool = False
    """It has several frames or slices. Unless bands are chosen, the first is shown."""
    first_decoding: Callable[[], Image.Image] | None = None
    """The image under `Preprocess.decoding` 1, if those rules could read it."""

    def bands_for(self, chosen: tuple[int, ...] | None) -> tuple[int, ...]:
        """The bands to show, given those of a `Preprocess`. Raises `Unreadable`."""
        is_grey = self.count - bool(self.alpha) == 1
        if chosen is None or (chosen == RGB and is_grey):
            if self.default_bands is None:
                raise Unreadable(f"it has {self.count} bands: choose three with --bands R,G,B")
            return self.default_bands
        if max(chosen) > self.count:
            listed = ",".join(map(str, chosen))
            raise Unreadable(f"it has no band {max(chosen)}, which --bands {listed} needs")
        return chosen

    def split(self, chosen: tuple[int, ...] | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Decode `bands_for(chosen)`, and the alpha band as uint8. Chosen bands have no alpha."""
        bands = self.bands_for(chosen)
        if not self.alpha or bands == chosen:
            return self.read(bands), None
        values = self.read((*bands, self.alpha))
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        # GDAL writes masks of 0 and 255 whatever the type.
        if values[..., -1].max() == 255:
            opaque = 255
        return values[..., :-1], deep.to_bytes(values[..., -1], (0, opaque))


def of_channels(shape: tuple[int, ...], itemsize: int, decode: Callable[[], np.ndarray]) -> Raster:
    """A raster whose channels are grey or RGB, with or without alpha, or else many bands.

    Args:
        shape: Height, width and channels.
        itemsize: The bytes of one value.
        decode: Returns the values, with the channels last.

    Returns:
        The raster.
    """
    height, width, count = shape

    def read(bands: Sequence[int]) -> np.ndarray:
        return select(np.atleast_3d(decode()), bands)

    return Raster(
        width=width,
        height=height,
        count=count,
        default_bands=(1,) if count < 3 else RGB if count < 5 else None,
        alpha=count if count in (2, 4) else None,
        read=read,
        decoded_bytes=height * width * count * itemsize,
    )


def of_array(values: np.ndarray) -> Raster:
    """`of_channels` for values in memory, of (height, width) or (height, width, channels)."""
    return of_channels(np.atleast_3d(values).shape, values.itemsize, lambda: values)


def select(values: np.ndarray, bands: Sequence[int]) -> np.ndarray:
    """Some bands of (height, width, bands). The first few in their order are not copied."""
    if list(bands) == list(range(1, len(bands) + 1)):
        return values[..., : len(bands)]
    return values[..., [band - 1 for band in bands]]
