"""Maps of where in an image an answer came from, laid over the whole picture."""

import dataclasses
import io
import itertools

import numpy as np
from PIL import Image

from . import decode
from .forward import Forward
from .preprocess import Preprocess

CELLS = 8
"""Occlusion blurs each square of two by two, among this many cells a side."""
OCCLUSION_PASSES = (CELLS - 1) ** 2 + 1
# From cold to hot, as (position, red, green, blue, opacity).
COLOURS = np.array(
    [
        (0.0, 120, 30, 130, 0.0),
        (0.3, 120, 30, 130, 0.15),
        (0.65, 240, 80, 30, 0.5),
        (1.0, 255, 235, 60, 0.65),
    ]
)


def by_occlusion(forward: Forward, pixels: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """For a network that gives nothing but logits: how far they fall when a part is blurred.

    Args:
        forward: The network.
        pixels: One image, as its input.
        direction: The weights of the sum of logits to explain.

    Returns:
        A grid of `CELLS` a side.
    """
    height, width, _ = pixels.shape
    image = Image.fromarray(pixels.squeeze(-1) if pixels.shape[-1] == 1 else pixels)
    small = image.resize((CELLS // 2, CELLS // 2), Image.Resampling.BOX)
    blurred = np.atleast_3d(np.asarray(small.resize((width, height), Image.Resampling.BILINEAR)))
    windows = np.zeros((OCCLUSION_PASSES, CELLS, CELLS), np.float32)
    for number, (y, x) in enumerate(itertools.product(range(CELLS - 1), repeat=2), start=1):
        windows[number, y : y + 2, x : x + 2] = 1
    # Soft edges, because a sharp one would itself be something to see.
    masks = (enlarged(window, (width, height))[..., None] for window in windows)
    batch = np.stack([np.uint8(np.rint(pixels * (1 - m) + blurred * m)) for m in masks])
    values = forward(batch).logits @ direction
    return np.tensordot(values[0] - values, windows, 1) / windows.sum(0)


def smoothed(grid: np.ndarray) -> np.ndarray:
    """`grid` under a Gaussian of 0.7 cells."""
    for _ in range(2):
        padded = np.pad(grid, ((1, 1), (0, 0)), "edge")
        grid = (padded[:-2] + 2 * padded[1:-1] + padded[2:]).T / 4
    return grid


def of_picture(grid: np.ndarray, size: tuple[int, int], preprocess: Preprocess) -> np.ndarray:
    """Enlarge a map of a model's input to the picture that it came from.

    Args:
        grid: The map, of any size.
        size: The upright picture's width and height.
        preprocess: Says which part of it the model saw. The rest gets 0.

    Returns:
        float32 (height, width).
    """
    across, down = decode.resized_size(*size, preprocess)
    width = max(1, round(size[0] * preprocess.width / across))
    height = max(1, round(size[1] * preprocess.height / down))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    whole = np.zeros(size[::-1], np.float32)
    whole[top : top + height, left : left + width] = enlarged(grid, (width, height))
    return whole


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """`image`, coloured by a map of any size: not at all at 0, and yellow at its peak or at 1."""
    levels = enlarged(heat / max(1.0, float(heat.max())), image.size).clip(0, 1)
    palette = [np.interp(np.linspace(0, 1, 256), COLOURS[:, 0], c) for c in COLOURS.T[1:]]
    colours = (np.stack(palette, -1) * (1, 1, 1, 255)).astype(np.uint8)[np.uint8(255 * levels)]
    return Image.alpha_composite(image.convert("RGBA"), Image.fromarray(colours)).convert("RGB")


def as_jpeg(content: bytes, grid: np.ndarray, preprocess: Preprocess, side: int = 0) -> bytes:
    """Draw a map over a file.

    Args:
        content: The image file.
        grid: The map of the model's input.
        preprocess: The model's.
        side: The longest side of the result. By default it has the file's size.

    Returns:
        A JPEG file of the whole upright picture.
    """
    unreduced = dataclasses.replace(preprocess, interpolation="nearest")
    image = decode.picture_of(content, preprocess if side else unreduced).image
    image.thumbnail((side or 65_500,) * 2)
    drawn = overlay(image, of_picture(grid, image.size, preprocess))
    drawn.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def enlarged(grid: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`grid`, interpolated to this width and height."""
    image = Image.fromarray(np.ascontiguousarray(grid, np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
