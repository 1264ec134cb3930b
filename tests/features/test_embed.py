"""The feature cache: what is computed again, and what is not."""

import dataclasses
import types

import numpy as np
import pytest
from helpers import stripes

import onchip
from onchip.data.store import memory_store
from onchip.features import embed
from onchip.features.embed import Embedder
from onchip.hardware.select import select
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, encode_model
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.preprocess import Preprocess

IMAGES, LABELS = stripes(40)
STORE = memory_store(IMAGES[..., None], LABELS.astype(np.int32))


@pytest.fixture(scope="module")
def model():
    card = ModelCard(
        architecture="stack",
        options={"layers": [{"type": "dense", "units": 16, "activation": "relu"}]},
        classes=tuple(map(ImageClass.of, "012")),
        preprocess=Preprocess(height=8, width=8, channels=1),
    )
    return Model(card, *build(card, Compute()).init(0))


@pytest.fixture
def extract(model, tmp_path):
    def run(store=STORE, model=model, target=None, **options):
        options = {"cache": tmp_path} | options
        embedder = Embedder(model.card, target or select("cpu"), len(store), **options)
        values = embedder((model.params, model.state), store).values
        return types.SimpleNamespace(values=values, **vars(embedder.work))

    return run


def changed(model, name):
    return dataclasses.replace(model, params=model.params | {name: model.params[name] + 1})


def test_only_new_images_are_computed_and_each_keeps_its_own_features(extract, monkeypatch):
    right = extract(cache=None).values
    extract(STORE.take(np.arange(5, 38)))
    order = np.random.default_rng(0).permutation(40)
    second = extract(STORE.take(order))
    assert (second.cached, second.computed) == (33, 7) and second.devices
    np.testing.assert_array_equal(second.values, right[order])

    monkeypatch.delattr(embed, "network_builder")
    third = extract()
    assert (third.cached, third.computed, third.seconds, third.devices) == (40, 0, 0, set())
    np.testing.assert_array_equal(third.values, right)


@pytest.mark.slow
def test_the_key_has_the_backbone_normalisation_and_precision_but_no_classifier(extract, model):
    extract()
    assert extract(model=changed(model, "classifier.bias")).computed == 0
    assert extract(model=changed(model, "dense1.bias")).computed == 40
    shifted = dataclasses.replace(model.card.preprocess, mean=(9.0,))
    card = dataclasses.replace(model.card, preprocess=shifted)
    assert extract(model=dataclasses.replace(model, card=card)).computed == 40
    half = dataclasses.replace(select("cpu"), precision="float16")
    assert extract(target=half).computed == 40
    logits = extract(output="logits").values
    raised = extract(model=changed(model, "classifier.bias"), output="logits")
    np.testing.assert_allclose(raised.values, logits + 1, atol=1e-5)


@pytest.mark.parametrize("suffix", ["keys", "values"])
def test_a_damaged_chunk_is_named_and_computed_again(extract, tmp_path, suffix):
    right = extract().values
    (path,) = tmp_path.glob(f"features-v1/*/*.{suffix}")
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)
    with notes.collect() as said:
        again = extract()
    assert again.computed == 40 and "damaged" in said[0]
    np.testing.assert_array_equal(again.values, right)
    assert extract().computed == 0


def test_a_cache_that_cannot_be_written_gives_a_warning_and_the_features(extract, tmp_path):
    (tmp_path / "features-v1").touch()
    with notes.collect() as said:
        assert extract().computed == 40
    assert "--cache DIR" in said[0]


def test_a_host_computes_what_another_host_lacks(extract):
    extract()
    other = np.packbits(np.arange(40) < 3).tobytes().hex()
    group = types.SimpleNamespace(gather=lambda own: [own, other])
    assert extract(group=group).computed == 3


def test_without_a_cache_an_image_is_still_computed_only_once(model, extract):
    embedder, weights = Embedder(model.card, select("cpu"), 40, cache=None), (model.params, {})
    embedder(weights, STORE.take(np.arange(30)))
    rows = np.arange(39, 9, -1)
    found = embedder(weights, STORE.take(rows)).values
    assert (embedder.work.cached, embedder.work.computed) == (0, 40)
    np.testing.assert_array_equal(found, extract().values[rows])


@pytest.mark.slow
def test_a_second_run_says_that_its_features_were_cached_and_claims_no_speed(model, tmp_path):
    (start := tmp_path / "start.safetensors").write_bytes(b"".join(encode_model(model)))
    first, second = (
        onchip.train(
            (IMAGES, LABELS), model=start, device="cpu", cache=tmp_path, out=tmp_path / name
        )
        for name in "ab"
    )
    assert first["receipt"]["images_per_s"] and second["receipt"]["images_per_s"] is None
    assert any("40 of 40 images came from the cache" in note for note in second["notes"])
    assert first["result"] == second["result"]


def test_a_gpu_is_told_how_much_work_an_image_is(model):
    gpu = dataclasses.replace(select("cpu"), platform="gpu")
    assert Embedder(model.card, gpu, 1, cache=None)._flops_per_image() == 2 * (64 * 16 + 16 * 3)
