"""A ViT whose classifier reads chosen blocks."""

import dataclasses

import jax
import numpy as np
import pytest
from small_models import CARDS, stored

from onchip.models.architectures.vit import feature_parts, with_features
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import read_model
from onchip.runtime.errors import InputError

IMAGES = np.random.default_rng(0).standard_normal((2, 10, 12, 3), np.float32)


def small(folder, name="vit", **options):
    return read_model(stored(folder, name, options=CARDS[name]["options"] | options))


def extras(model):
    apply = jax.jit(build(model.card, Compute()).apply, static_argnums=4)
    return apply(model.params, model.state, IMAGES, None, False)[1]


@pytest.mark.parametrize(
    ("depth", "blocks"), [(12, [3, 6, 9, 12]), (27, [7, 14, 21, 27]), (2, [1, 2])]
)
def test_parts_come_from_evenly_spaced_blocks(tmp_path, depth, blocks):
    parts = feature_parts(small(tmp_path, depth=depth).card)
    assert parts == [f"{n}.{pooling}" for n in blocks for pooling in ("token", "mean", "max")]


def test_parts_are_what_a_network_that_ends_there_gives(tmp_path):
    model = small(tmp_path)
    mixed = extras(with_features(model, ["2.mean", "1.max", "1.token", "2.token", "1.mean"]))
    whole = extras(model)["features"]
    first = dataclasses.replace(model.card, options=model.card.options | {"depth": 1})
    short = extras(dataclasses.replace(model, card=first))
    token, mean = np.split(short["features"], 2, -1)
    largest = short["feature_map"].max((1, 2))
    expected = np.hstack([whole[:, 8:], largest, token, whole[:, :8], mean])
    np.testing.assert_allclose(mixed["features"], expected, atol=1e-5)
    np.testing.assert_allclose(
        mixed["feature_map"].mean((1, 2)), np.hstack([mean, whole[:, 8:]]), atol=1e-5
    )


def test_layers_that_no_part_needs_are_dropped(tmp_path):
    model = with_features(small(tmp_path, depth=4), ["2.max", "1.token", "1.mean"])
    build(model.card, Compute()).check_fit(model.params, model.state)
    assert {name.split(".")[1] for name in model.params if "blocks" in name} == {"0", "1"}
    np.testing.assert_array_equal(model.params["classifier.kernel"], np.zeros((24, 3)))


@pytest.mark.parametrize(
    "parts", [[], ["3.mean"], ["0.mean"], ["1.sum"], ["mean"], ["1.max", "1.max"], ["embedding"]]
)
def test_a_part_that_the_network_lacks_is_refused(tmp_path, parts):
    with pytest.raises(InputError, match="features"):
        with_features(small(tmp_path), parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["registers", "siglip"])
def test_every_part_and_gradient_is_the_same_on_the_tuned_path(tmp_path, name):
    model = small(tmp_path, name)
    model = with_features(model, feature_parts(model.card))

    def results(compute):
        def loss(params):
            found = build(model.card, compute).apply(params, {}, IMAGES, None, True)[1]
            return (found["features"] ** 3).sum(), found

        return jax.jit(jax.grad(loss, has_aux=True))(model.params)

    gradients, found = tuned = results(Compute(single_device=True))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max()),
        tuned,
        results(Compute(plain=True)),
    )
    assert all(value.any() for name, value in gradients.items() if "classifier" not in name)
    assert found["feature_map"].shape[1:3] == (5, 6)
