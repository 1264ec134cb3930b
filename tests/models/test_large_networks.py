import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onchip.models.architectures.vit import attend
from onchip.models.registry import build, with_classes
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.preprocess import Preprocess

TINY_VIT = {"width": 8, "depth": 2, "heads": 2, "mlp_width": 16, "patch": 4, "grid": 3}


def classes(ids):
    return tuple(ImageClass.of(str(id)) for id in ids)


def card(architecture, side, ids="abc", head="logits", **options):
    return ModelCard(
        architecture=architecture,
        options=options,
        head=head,
        classes=classes(ids),
        preprocess=Preprocess(height=side, width=side, channels=3),
    )


def fresh(card):
    return Model(card, *build(card, Compute()).init(0))


def outputs(model, images):
    apply = jax.jit(build(model.card, Compute()).apply, static_argnums=4)
    return apply(model.params, model.state, images, None, False)[:2]


@pytest.mark.parametrize(
    ("architecture", "side", "options", "weights", "feature_map"),
    [
        ("resnet18", 224, {}, 11_689_512, (7, 7, 512)),
        ("resnet34", 224, {}, 21_797_672, (7, 7, 512)),
        ("resnet50", 224, {}, 25_557_032, (7, 7, 2048)),
        ("inception_v3", 299, {"auxiliary": True, "dropout": 0.2}, 27_161_264, (8, 8, 2048)),
        ("vit", 224, {}, 22_050_664, (14, 14, 384)),
    ],
)
@pytest.mark.slow
def test_published_sizes_and_half_precision(architecture, side, options, weights, feature_map):
    network = build(card(architecture, side, range(1000), **options), Compute("tpu", "bfloat16"))
    assert sum(math.prod(like.shape) for like in network.shapes[0].values()) == weights
    images = jax.ShapeDtypeStruct((2, side, side, 3), jnp.float32)
    logits, extras, state = jax.eval_shape(
        lambda *given: network.apply(*given, True), *network.shapes, images, jax.random.key(0)
    )
    assert (logits.shape, logits.dtype) == ((2, 1000), jnp.float32)
    assert extras["feature_map"].shape[1:] == feature_map
    assert extras["features"].dtype == jnp.bfloat16
    assert ("auxiliary" in extras) == ("auxiliary" in options)
    assert all(like.dtype == jnp.float32 for like in state.values())


def test_fresh_resnet_blocks_pass_their_input_on():
    params = fresh(card("resnet18", 32)).params
    silent = {name for name, value in params.items() if name.endswith("scale") and not value.any()}
    assert silent == {f"stages.{s}.{b}.units.1.norm.scale" for s in range(4) for b in range(2)}


@pytest.mark.slow
def test_every_weight_of_a_vit_gets_a_gradient():
    network = build(card("vit", 8, **TINY_VIT, layer_scale=0.1), Compute())
    images = np.random.default_rng(0).standard_normal((2, 8, 8, 3), np.float32)

    def loss(params):
        return network.apply(params, {}, images, jax.random.key(0), True)[0][:, 0].sum()

    gradients = jax.jit(jax.grad(loss))(network.init(0)[0])
    assert [name for name, value in gradients.items() if not value.any()] == []


@pytest.mark.slow
def test_a_backbone_gives_features_at_any_size_from_the_same_weights():
    params = fresh(card("vit", 12, "", **TINY_VIT)).params
    larger = card("vit", 20, "", **TINY_VIT, pool="token+mean")
    logits, extras = outputs(Model(larger, params, {}), np.ones((1, 20, 20, 3), np.float32))
    assert (logits.shape, extras["features"].shape) == ((1, 0), (1, 16))
    np.testing.assert_allclose(
        extras["feature_map"].mean((1, 2)), extras["features"][:, 8:], atol=1e-5
    )


@pytest.mark.parametrize(
    ("wrong", "fix"),
    [
        (card("vit", 100, patch=14), "--image-size 112"),
        (card("inception_v3", 64), "--image-size 75"),
        (card("inception_v3", 224, auxiliary=True), "--image-size 299"),
    ],
)
def test_an_impossible_size_is_refused(wrong, fix):
    with pytest.raises(InputError, match=fix):
        build(wrong, Compute())


@pytest.mark.gpu
def test_fused_attention_agrees_with_the_plain_one():
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    qkv = jax.random.normal(jax.random.key(0), (3, 4, 197, 6, 64), jnp.bfloat16)

    def gradient(plain):
        compute = Compute("gpu", "bfloat16", plain)
        loss = jax.grad(lambda qkv: jnp.square(attend(*qkv, compute).astype(jnp.float32)).sum())
        return np.asarray(jax.jit(loss)(qkv), np.float32)

    assert np.linalg.norm(gradient(False) - gradient(True)) < 0.03 * np.linalg.norm(gradient(True))


IMAGES = np.random.default_rng(0).standard_normal((3, 4, 4, 3), np.float32)


@pytest.mark.slow
def test_classes_that_stay_keep_their_logits():
    before = fresh(card("stack", 4, "abc", layers=[]))
    after = with_classes(before, classes("cxa"), seed=0)
    old, new = outputs(before, IMAGES)[0], outputs(after, IMAGES)[0]
    np.testing.assert_allclose(new[:, [0, 2]], old[:, [2, 0]], atol=1e-6)
    assert 0 < np.abs(after.params["classifier.kernel"][:, 1]).max() <= 0.02


def test_a_sigmoid_keeps_its_meaning():
    before = fresh(card("stack", 4, "ab", "sigmoid", layers=[]))
    old = outputs(before, IMAGES)[0]
    swapped = with_classes(before, classes("ba"), seed=0)
    np.testing.assert_allclose(outputs(swapped, IMAGES)[0], -old, atol=1e-6)
    wider = with_classes(before, classes("abc"), seed=0)
    assert wider.card.head == "logits"
    np.testing.assert_allclose(np.diff(outputs(wider, IMAGES)[0][:, :2]), old, atol=1e-6)


@pytest.mark.parametrize(
    "start", [card("vit", 8, "", **TINY_VIT), card("inception_v3", 299, auxiliary=True)]
)
def test_new_classes_fit_the_network(start):
    blank = [{n: np.zeros(s.shape) for n, s in g.items()} for g in build(start, Compute()).shapes]
    model = with_classes(Model(start, *blank), classes("vwxyz"), seed=0)
    expected = {name: like.shape for name, like in build(model.card, Compute()).shapes[0].items()}
    assert {name: value.shape for name, value in model.params.items()} == expected
