import shutil

import pytest

from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, encode_model
from onchip.runtime.classes import ImageClass
from onchip.runtime.preprocess import Preprocess


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A small network whose features tell `stripes` apart."""
    card = ModelCard(
        architecture="stack",
        options={"layers": [{"type": "dense", "units": 128, "activation": "relu"}]},
        classes=tuple(map(ImageClass.of, "ab")),
        preprocess=Preprocess(height=12, width=12, channels=1),
    )
    path = tmp_path_factory.mktemp("backbone") / "model.safetensors"
    path.write_bytes(b"".join(encode_model(Model(card, *build(card, Compute()).init(0)))))
    return path


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as started:
        yield started.chromium.launch(executable_path=chromium)
