"""Whole runs in Keras, as its tutorials write them. Each returns the test accuracy."""

import math
from pathlib import Path

import numpy as np

from benchmarks.cases import normalised
from benchmarks.contestants.with_keras import model_for
from onchip.core.images import Augmentation
from onchip.recipes import load


def mlp(data: str) -> float:
    recipe, arrays = load.load("mnist-mlp"), np.load(data)
    images, labels, phase = (
        normalised(arrays["x_train"], recipe),
        arrays["y_train"],
        recipe.phase[0],
    )
    model = model_for(recipe, images.shape[1:], int(labels.max()) + 1)
    model.fit(images, labels, phase.batch_size, int(phase.epochs), verbose=0)
    test = normalised(arrays["x_test"], recipe)
    return model.evaluate(test, arrays["y_test"], batch_size=1024, verbose=0)[1]


def photos_cnn(folder: str, epochs: int, seed: int) -> float:
    import keras

    keras.utils.set_random_seed(seed)
    recipe, rng = load.load("photos-cnn"), np.random.default_rng(seed)
    side, batch = recipe.input.size, recipe.phase[0].batch_size
    classes = sorted(path.name for path in Path(folder, "train").iterdir())

    def read(split: str) -> tuple[list, np.ndarray]:
        paths = sorted(Path(folder, split).glob("*/*"))
        pictures = [keras.utils.load_img(path, target_size=(side, side)) for path in paths]
        return pictures, np.array([classes.index(path.parent.name) for path in paths])

    (pictures, labels), (test, answers) = read("train"), read("test")
    model = model_for(recipe, (side, side, 3), len(classes))
    for _ in range(epochs):
        varied = np.stack([_varied(picture, recipe.augment, rng) for picture in pictures])
        model.fit(normalised(varied, recipe), labels, batch, verbose=0)
    return model.evaluate(normalised(np.stack(test), recipe), answers, batch, verbose=0)[1]


def _varied(picture: object, how: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """What ImageDataGenerator did, which Keras 3 no longer has. Gaps take the nearest edge."""
    from PIL import Image

    side = picture.width
    margin = math.ceil(side * how.zoom)
    padded = np.pad(np.asarray(picture), [(margin, margin)] * 2 + [(0, 0)], mode="edge")
    across, down = rng.uniform(1 - how.zoom, 1 + how.zoom, 2)
    lean = math.radians(rng.uniform(-how.shear, how.shear))
    across *= rng.choice([-1, 1]) if how.flip else 1
    matrix = np.array([[across * math.cos(lean), 0], [-down * math.sin(lean), down]])
    shift = margin + side / 2 - matrix @ [side / 2, side / 2]
    warped = Image.fromarray(padded).transform(
        (side, side), Image.AFFINE, np.c_[matrix, shift].ravel().tolist(), Image.BILINEAR
    )
    return np.asarray(warped)
