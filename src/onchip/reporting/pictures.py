"""Small pictures for the report and TensorBoard, drawn with Pillow."""

import base64
import io
import math

import numpy as np
from PIL import Image

from onchip.runtime import heatmaps

SIDE = 144
LOSSLESS_SIDE = 64
"""Pictures up to this size are kept pixel for pixel, and the page enlarges them."""


def thumbnail(pixels: np.ndarray, side: int = SIDE) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    return image


def with_heat(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The picture in grey, coloured where `heat`, a grid of any size, is high."""
    scale = SIDE / max(pixels.shape[:2])
    size = max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))
    grey = thumbnail(pixels).convert("L").resize(size, Image.Resampling.BILINEAR)
    return heatmaps.overlay(grey, heat)


def sheet(images: np.ndarray, columns: int = 8) -> Image.Image:
    tiles = [thumbnail(pixels, 96) for pixels in images]
    width, height = (side + 2 for side in tiles[0].size)
    size = width * min(columns, len(tiles)), height * math.ceil(len(tiles) / columns)
    whole = Image.new(tiles[0].mode, size, "white")
    for index, tile in enumerate(tiles):
        whole.paste(tile, (index % columns * width + 1, index // columns * height + 1))
    return whole


def encoded(image: Image.Image, lossless: bool) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if lossless else "JPEG", quality=85)
    return buffer.getvalue()


def data_url(image: Image.Image, lossless: bool = False) -> str:
    lossless |= max(image.size) <= LOSSLESS_SIDE
    content = base64.b64encode(encoded(image, lossless)).decode()
    return f"data:image/{'png' if lossless else 'jpeg'};base64,{content}"
