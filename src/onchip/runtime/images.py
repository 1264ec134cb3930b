"""Turns the images that a program holds into a model's pixels: paths, bytes, Pillow and arrays."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL import Image

from . import decode, formats, notes, raster, video
from .errors import InputError
from .preprocess import Preprocess
from .threads import in_parallel

CHANNELS = (1, 3, 4)
DECODED_AT_ONCE = 64
ENCODED = bytes | bytearray | memoryview
ACCEPTED = "Give a path, the bytes of an image file, a Pillow image or a uint8 array."

# Pillow reads a file at its first use, which two threads must not do at once.
_pillow_load = threading.Lock()


class Input(NamedTuple):
    """An image or a video's frame, ready for the model."""

    path: str | None
    pixels: np.ndarray
    size: tuple[int, int]
    """The upright picture's width and height."""
    time: float | None = None
    frame: Image.Image | None = None
    """A video's frame at its full size."""


OnUnreadable = Callable[[str, str], object]
"""Takes the name of an image that cannot be read, and the reason."""


def each(images: Any, preprocess: Preprocess) -> Iterable[Any]:
    """The images of an iterable, those along an array's first axis, or the only one."""
    if isinstance(images, str | Mapping | Image.Image | ENCODED):
        return [images]
    if not hasattr(images, "__array__"):
        return images if isinstance(images, Iterable) else [images]
    array = np.asarray(images)
    if array.ndim == 3 and array.shape[2] not in CHANNELS and not preprocess.bands:
        # For a colour model, three planes are more likely one image with its channels first.
        return [array] if len(array) == preprocess.channels == 3 else list(array)
    return (
        list(array)
        if array.ndim == 4 or (array.ndim, array.dtype.kind in "OU") == (1, True)
        else [array]
    )


def path_of(image: Any) -> str | None:
    return os.fsdecode(image) if isinstance(image, str | os.PathLike) else None


def refuse(name: str, reason: str) -> NoReturn:
    """The `OnUnreadable` that raises."""
    raise InputError(f"Cannot read {name:.500}: {reason}.", ACCEPTED) from None


def noting(skipped: list[dict[str, str]]) -> OnUnreadable:
    """The `OnUnreadable` that names the image, and appends it to a result's `skipped`."""

    def skip(name: str, reason: str) -> None:
        notes.warn(f"Left out {name}: {reason}.")
        skipped.append({"path": name, "kind": "unreadable", "message": reason})

    return skip


def inputs(
    images: Any,
    preprocess: Preprocess,
    every: float | None = None,
    on_unreadable: OnUnreadable = refuse,
) -> Iterator[Input]:
    """Decode and resize images as training did, holding only a few at a time.

    Args:
        images: What `each` takes: paths, bytes, Pillow images and arrays, of any sizes.
        preprocess: The size to fit them to, and how.
        every: For a video, the seconds between the frames to take. By default all are taken.
        on_unreadable: If it returns, that image is left out.

    Returns:
        The images and the videos' frames, in order.
    """
    source = each(images, preprocess)
    alone = isinstance(source, Sized) and len(source) == 1
    waiting: list[tuple[str, Any]] = []

    def one(row: int) -> tuple[Input, bool] | str:
        name, image = waiting[row]
        try:
            picture = decode.picture_of(opened(image, name, preprocess), preprocess)
        except decode.Unreadable as why:
            return str(why)
        return Input(path_of(image), picture.fit(preprocess), picture.size), picture.more_frames

    def decoded() -> Iterator[Input]:
        results = [one(0)] if len(waiting) == 1 else in_parallel(one, np.arange(len(waiting)))
        for (name, _), result in zip(waiting, results, strict=True):
            if isinstance(result, str):
                on_unreadable(name, result)
                continue
            if result[1]:
                warn_of_frames([name])
            yield result[0]
        waiting.clear()

    for number, image in enumerate(source):
        path = path_of(image)
        if path and video.is_video(path, every):
            yield from decoded()
            try:
                for time, frame in video.frames(path, every):
                    yield Input(path, decode.pixels_of(frame, preprocess), frame.size, time, frame)
            except decode.Unreadable as why:
                on_unreadable(path, str(why))
            continue
        waiting.append((path or ("the image" if alone else f"images[{number}]"), image))
        # An iterator may put its next image into the same array.
        may_change = not (path or isinstance(image, bytes) or isinstance(source, Sequence))
        if may_change or len(waiting) == DECODED_AT_ONCE:
            yield from decoded()
    yield from decoded()


def warn_of_frames(names: list[str]) -> None:
    """Say that only the first frame is used of the files with these `names`."""
    others = f" and {len(names) - 3:,} more" * (len(names) > 3)
    verb = "has" if len(names) == 1 else "have"
    notes.warn(f"{', '.join(names[:3])}{others} {verb} several frames. Only the first is used.")


def opened(image: Any, name: str, preprocess: Preprocess) -> bytes | decode.Opened:
    """`image` as `decode` takes it for a model with this `preprocess`. Errors call it `name`."""
    if isinstance(image, str | os.PathLike):
        return _read(Path(os.fsdecode(image)))
    if isinstance(image, ENCODED):
        return bytes(image)
    if not isinstance(image, Image.Image) and not hasattr(image, "__array__"):
        raise decode.Unreadable(f"its type is {type(image).__name__}")
    if not isinstance(image, Image.Image):
        return _from_array(np.asarray(image), name, preprocess)
    if not image.width * image.height:
        raise decode.Unreadable("it has no pixels")
    with _pillow_load, formats.reading(image.format):
        if content := formats.file_behind(image):
            return content
        image.load()
    return image


def _read(path: Path) -> bytes:
    try:
        path = path.expanduser()
        if path.is_dir():
            raise InputError(
                f"{path} is a folder.", "Give a list of its files, or use onchip.predict."
            )
        size = path.stat().st_size
        if not path.is_file():
            raise decode.Unreadable("it is not a regular file")
        if size > decode.MAX_FILE_BYTES:
            raise decode.Unreadable(f"it is over the limit of {decode.MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise decode.Unreadable(str(getattr(error, "strerror", None) or error)) from None


def _from_array(array: np.ndarray, name: str, preprocess: Preprocess) -> decode.Opened:
    is_deep = preprocess.value_range and array.dtype != np.uint8 and array.dtype.kind in "iuf"
    if array.dtype != np.uint8 and not is_deep:
        raise InputError(
            f"Cannot read {name}: it is an array of {array.dtype}, not uint8.",
            "Give pixels from 0 to 255, such as (x * 255).round().astype('uint8') for values from "
            "0 to 1. The model normalises them itself.",
        )
    if array.ndim != 2 and not (
        array.ndim == 3 and (array.shape[2] in CHANNELS or preprocess.bands)
    ):
        raise InputError(
            f"Cannot read {name}: its shape is {array.shape}.",
            "Give (height, width) or (height, width, 1, 3 or 4). If the channels come first, use "
            "np.moveaxis(image, 0, -1). Several images can be given as a list.",
        )
    if not array.size:
        raise decode.Unreadable("it has no pixels")
    black, white = preprocess.value_range or (0, 1)
    if array.dtype.kind == "f" and max(-black, white) > 255 and 0 <= array.min() < array.max() <= 1:
        raise InputError(
            f"Cannot read {name}: its values are from 0 to 1, and the model's from {black:g} to "
            f"{white:g}.",
            "Give the values in the units of the training images.",
        )
    if is_deep or preprocess.bands:
        return raster.of_array(array)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
