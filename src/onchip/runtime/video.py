"""Reads the frames of a video or an animation, upright and one at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from . import formats
from .decode import UPRIGHT
from .errors import require
from .extras import optional
from .raster import MAX_PIXELS, TOO_LARGE, Unreadable

SUFFIXES = frozenset(
    "mp4 m4v mov 3gp mkv webm avi mpg mpeg mts m2ts wmv flv ogv".split()  # noqa: SIM905
)
ANIMATIONS = frozenset({"gif", "png", "apng", "webp", "avif"})
# Named, because playlists and some other containers open further files and addresses.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg"
ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation for the upper left four entries of a display matrix."""

Frame = tuple[float, Image.Image]
"""Its seconds from the first frame, and its picture."""


def check_every(every: float | None) -> None:
    """Refuse an `every` that is not a time."""
    require(every is None or 0 <= every < math.inf, "--every", every, "a number of seconds from 0")


def is_video(path: str, every: float | None) -> bool:
    """Whether `path` is read frame by frame. An animation is, if `every` was given."""
    suffix = Path(path).suffix[1:].lower()
    if suffix in ANIMATIONS and every is not None:
        try:
            with formats.reading(None), _animation(path) as image:
                return getattr(image, "is_animated", False)
        except Unreadable:  # Reading it as a picture says why.
            return False
    return suffix in SUFFIXES and not Path(path).expanduser().is_dir()


def frames(path: str, every: float | None) -> Iterator[Frame]:
    """Decode a file for which `is_video` holds.

    Args:
        path: The file.
        every: Take the first frame of each span of this many seconds. By default, all frames.

    Returns:
        The frames, in order.

    Raises:
        Unreadable: The file is not a video, or is damaged after the frames so far.
    """
    spans: list[int] = [-1]

    def wanted(time: float) -> bool:
        if not every:
            return True
        before, spans[0] = spans[0], math.floor(time / every + 1e-6)
        return spans[0] != before

    read = _of_video if Path(path).suffix[1:].lower() in SUFFIXES else _of_animation
    return read(path, wanted)


def _animation(path: str) -> Image.Image:
    return Image.open(Path(path).expanduser(), formats=formats.FORMATS)


def _of_animation(path: str, wanted: Callable[[float], bool]) -> Iterator[Frame]:
    milliseconds = 0.0
    with formats.reading(None), _animation(path) as image:
        for frame in ImageSequence.Iterator(image):
            frame.load()
            if wanted(milliseconds / 1000):
                yield milliseconds / 1000, frame.copy()
            milliseconds += frame.info.get("duration") or 100  # What browsers make of 0.


def _of_video(path: str, wanted: Callable[[float], bool]) -> Iterator[Frame]:
    av, start, time = optional("av"), None, None
    options: Any = {
        "container_options": {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    }
    if av.__version__.startswith(
        "18."
    ):  # The last for Python 3.11 refuses tags that are not UTF-8.
        options["metadata_errors"] = "replace"
    try:
        with (
            Path(path).expanduser().open("rb") as file,
            av.open(file, "r", **options) as container,
        ):
            if not container.streams.video:
                raise Unreadable("it has no video track")
            stream = container.streams.best("video")
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise Unreadable(TOO_LARGE)
            for number, frame in enumerate(container.decode(stream)):
                stamp = number / (stream.guessed_rate or 25) if frame.time is None else frame.time
                start = stamp if start is None else start
                if wanted(time := round(float(stamp - start), 6)):
                    yield time, _upright(frame, stream.sample_aspect_ratio or 1)
    except (av.FFmpegError, OSError) as error:
        state = "not a readable video" if time is None else f"damaged after {time:.2f} s"
        raise Unreadable(f"it is {state} ({error.strerror})") from None
    if time is None:
        raise Unreadable("it has no frames")


def _upright(frame: Any, pixel_aspect: Any) -> Image.Image:
    width = min(max(round(frame.width * pixel_aspect), 1), 4 * frame.width)
    image = Image.fromarray(frame.to_ndarray(format="rgb24", width=width))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        entries = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
        turn = tuple(np.rint(entries / max(np.abs(entries).max(), 1)).astype(int).tolist())
        if turn in ORIENTATIONS:
            return image.transpose(UPRIGHT[ORIENTATIONS[turn]])
    return image
