"""A ViT on the fused kernels and on the rewrites in JAX, against the plain one."""

import jax
import numpy as np
import pytest
from agreeing import QUICK_CODE, normal

from onchip.core.images import ImageClass, Preprocess
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.ops.fused import cpus
from onchip.runs.model import ModelCard

pytestmark = pytest.mark.slow

CARD = ModelCard(
    architecture="vit",
    options={"width": 24, "depth": 2, "heads": 2, "mlp_width": 64, "patch": 2, "grid": 3}
    | {"layer_scale": 0.5},
    classes=(ImageClass.of("a"), ImageClass.of("b")),
    preprocess=Preprocess(height=4, width=4, channels=3),
)
IMAGES = normal(2, 4, 4, 3)


def gradients_and_outputs(network, params, fused=False):
    def outputs(params):
        logits, extras, _ = network.apply(params, {}, IMAGES, None, False)
        return (logits * normal(2, 2)).sum(), (logits, extras)

    lowered = jax.jit(jax.grad(outputs, has_aux=True)).lower(params)
    assert ("onchip_attention" in lowered.as_text()) == fused
    return jax.tree.leaves(lowered.compile(QUICK_CODE)(params))


@pytest.fixture(scope="module")
def plain():
    network = build(CARD, Compute(plain=True))
    params = {
        name: normal(*like.shape, seed=seed) / 3
        for seed, (name, like) in enumerate(network.shapes[0].items())
    }
    return params, gradients_and_outputs(network, params)


@pytest.mark.parametrize("fused", [True, False])
def test_a_vit_agrees_with_the_plain_one_in_outputs_and_every_gradient(plain, fused):
    if fused and not cpus.best():
        pytest.skip("needs Linux on x86-64 with AVX2")
    network, (params, results) = build(CARD, Compute(single_device=fused)), plain
    for found, wanted in zip(gradients_and_outputs(network, params, fused), results, strict=True):
        assert np.abs(found - wanted).max() <= 2e-5 * np.abs(wanted).max()
    packed = network.pack(params)
    assert packed["blocks.0.mlp.expand.kernel"].ndim == 3
    forward = jax.jit(lambda own: network.apply(own, {}, IMAGES, None, False)[0])
    np.testing.assert_allclose(forward(packed), forward(params), atol=0 if fused else 1e-6)
