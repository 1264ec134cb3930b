import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written
from PIL import Image

import onchip
from onchip.core.images import ImageClass, Preprocess
from onchip.runs.model import Model, ModelCard, encode_model


@pytest.fixture(scope="session")
def brightest(tmp_path_factory):
    """A model file whose logits are ln 8 times an image's three pixels, from 0 to 1.

    So one white pixel gives its class a probability of 0.8, and each other class 0.1.
    """
    card = ModelCard(
        architecture="stack",
        options={"layers": []},
        classes=tuple(map(ImageClass.of, ("cat", "dog", "fox"))),
        preprocess=Preprocess(height=1, width=3, channels=1),
    )
    kernel, bias = np.float32(np.log(8) * np.eye(3)), np.zeros(3, np.float32)
    model = Model(card, {"classifier.kernel": kernel, "classifier.bias": bias}, {})
    path = tmp_path_factory.mktemp("brightest") / "animals.safetensors"
    path.write_bytes(encode_model(model))
    return path


@pytest.fixture
def folders(tmp_path):
    """Makes class folders from the answer that `brightest` is to give to each image."""

    def make(**answers):
        for name, wanted in answers.items():
            (tmp_path / "data" / name).mkdir(parents=True)
            for number, answer in enumerate(wanted):
                pixels = np.uint8([[255 * (letter == answer) for letter in "cdf"]])
                Image.fromarray(pixels).save(tmp_path / "data" / name / f"{number}.png")
        return tmp_path / "data"

    return make


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run on 60 photos without splits, of which it held out 15, and their folder."""
    root = tmp_path_factory.mktemp("trained")
    for number, (image, label) in enumerate(zip(*stripes(60), strict=True)):
        folder = root / "photos" / "abc"[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    recipe = written(root / "tiny.toml", TINY_CNN)
    record = onchip.train(root / "photos", recipe=recipe, val=0.25, out=root / "run", device="cpu")
    return record, root / "photos"
