"""Several ViTs as one network, and a ViT that sees a picture in tiles."""

import dataclasses

import jax
import numpy as np
import pytest
from models.test_pretrained import DINOV2, dinov2_tensors, saved
from small_models import stored

from onchip.data.augment import to_input
from onchip.data.store import memory_store
from onchip.features.embed import Embedder
from onchip.features.parts import Parts, with_all_parts
from onchip.hardware.select import select
from onchip.models.architectures import ensemble
from onchip.models.loading import load_model
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, read_model
from onchip.runtime.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(3, 8, 12, 3), dtype=np.uint8)


def run(model, pixels):
    network = build(model.card, Compute(plain=True))

    def apply(x):
        return network.apply(model.params, {}, to_input(x, model.card.preprocess), None, False)

    logits, extras, _ = jax.jit(apply)(pixels)
    return np.asarray(logits), np.asarray(extras["features"])


@pytest.fixture
def model(tmp_path):
    return read_model(stored(tmp_path, "ensemble"))


def test_tiles_average_the_whole_picture_with_its_quarters(model):
    card = ensemble.member_cards(model.card)[0]
    tiled = Model(card, ensemble.member_weights(model.params, 0), {})
    half = dataclasses.replace(card.preprocess, height=4, width=6)
    plain = dataclasses.replace(card, options=card.options | {"tiles": False}, preprocess=half)
    views = [PIXELS.reshape(3, 4, 2, 6, 2, 3).mean((2, 4))]
    views += [PIXELS[:, y : y + 4, x : x + 6] for y in (0, 4) for x in (0, 6)]
    found = run(dataclasses.replace(tiled, card=plain), np.concatenate(views))[1]
    whole, *quarters = found.reshape(5, 3, 16)
    pooled = np.hstack([np.mean(quarters, 0)[:, :8], np.max(quarters, 0)[:, 8:]])
    np.testing.assert_allclose(run(tiled, PIXELS)[1], (whole + pooled) / 2, atol=1e-5)


def test_members_computed_apart_give_the_features_of_the_whole(model):
    _, features = run(model, PIXELS)
    embedder = Embedder(model.card, select("cpu", count=1), 3, cache=None)
    store = memory_store(PIXELS, np.zeros(3, np.int32))
    np.testing.assert_allclose(embedder((model.params, {}), store).values, features, atol=1e-4)
    assert embedder.work.computed == 3


def test_pruning_keeps_the_answers_and_the_parts_for_distances(model):
    whole = with_all_parts(model)
    parts, kernel = Parts.of(whole.card), np.zeros_like(whole.params["classifier.kernel"])
    kernel[parts.columns([3, len(parts.each) - 1])] = [1, -2, 0.5]
    whole = dataclasses.replace(whole, params=whole.params | {"classifier.kernel": kernel})
    pruned = parts.pruned(whole)
    assert [member["options"]["features"] for member in pruned.card.options["members"]] == [
        ["2.token", "2.mean", "1.mean"],
        ["embedding", "2.max"],
    ]
    np.testing.assert_allclose(run(pruned, PIXELS)[0], run(whole, PIXELS)[0], atol=1e-5)


def test_names_joined_by_a_plus_load_as_one_network(tmp_path):
    one = saved(tmp_path / "one", DINOV2, dinov2_tensors())
    assert len(ensemble.member_cards(load_model(f"{one}+{one}").model.card)) == 2
    with pytest.raises(InputError, match="must be a ViT for colour images, not 'resnet18'"):
        ensemble.join([load_model(one).model, read_model(stored(tmp_path, "resnet18"))])
