"""`onchip.similar`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from onchip.config import PathLike
from onchip.core.files import cache_or_none, cache_root
from onchip.data.duplicates import unit_vectors
from onchip.data.sources import NO_LABELS, open_data
from onchip.data.store import memory_store
from onchip.hardware.select import check_device, select
from onchip.results import SimilarResult
from onchip.runtime import formats
from onchip.runtime.errors import InputError, require
from onchip.runtime.extras import optional
from onchip.runtime.images import inputs
from onchip.runtime.predictor import check_top


def similar(
    data: Any,
    query: Any,
    *,
    top: int = 10,
    model: PathLike | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    strict: bool = False,
    cache: PathLike | None = None,
) -> SimilarResult:
    """Find the images that are most like an image or a description.

    Args:
        data: Images, in any form that `train` takes. Their labels are ignored.
        query: An image, as `Predictor.predict` takes one, or words. Words need the `text` extra.
        top: How many images to return.
        model: Pretrained weights for the features. By default DINOv2, and for words SigLIP 2.
        encoding: As for `review`, like `bands`, `image_size`, `device`, `precision`, `strict` and
            `cache`.

    Returns:
        `matches`, each with its `path` and cosine `similarity`, the nearest first; `features`, and
        the `skipped` files.
    """
    check_device(device)
    check_top(top)
    if by_words := _is_words(query):
        optional("tokenizers")
    dataset = open_data(data, label=NO_LABELS, encoding=encoding, cache=cache_root(cache))
    target = select(device, precision=precision)
    from onchip.features.backbone import load_backbone
    from onchip.features.embed import Embedder
    from onchip.labelling.images import load_images
    from onchip.models.pretrained import text_tower

    name = os.fspath(model) if model else text_tower.DEFAULT if by_words else None
    if name and by_words and not text_tower.has_text_tower(name):
        raise InputError(f"{name} knows no words.", "Leave out --model, or give an image file.")
    name, backbone = load_backbone(dataset, target.platform, name, image_size, bands)
    network, options = (
        backbone.model,
        {"cache": cache_or_none(cache), "fastest": precision == "auto"},
    )
    if by_words:
        wanted = text_tower.TextTower(name)([query])
    else:
        pixels = next(inputs([query], network.card.preprocess)).pixels[None]
        embedder = Embedder(network.card, target, 1, **cast(Any, options))
        wanted, _ = embedder((network.params, network.state), memory_store(pixels, np.zeros(1)))
    images, work, skipped = load_images(
        dataset, network, target, strict=strict, **cast(Any, options)
    )
    cosines = images.units @ unit_vectors(wanted[:, : images.units.shape[1]])[0]
    nearest = np.argsort(-cosines, kind="stable")[:top].tolist()
    return {
        "matches": [
            {"path": images.path(row), "similarity": float(cosines[row])} for row in nearest
        ],
        "features": {"model": name, "cached": work.cached, "computed": work.computed},
        "skipped": [cast(Any, dataclasses.asdict(problem)) for problem in skipped],
    }


def _is_words(query: Any) -> bool:
    """A name that ends as an image's does is a file, so that a mistyped one downloads nothing."""
    if not isinstance(query, str | os.PathLike):
        return False
    require(bool(os.fspath(query).strip()), "QUERY", query, "an image file or words")
    path = os.path.expanduser(query)  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a long name)
        return False
    if not isinstance(query, str) or Path(path).suffix[1:].lower() in formats.SUFFIXES:
        raise InputError(f"{query} is not a file.", "Give an image file, or words.")
    return True
