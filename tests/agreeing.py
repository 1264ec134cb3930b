"""Compare a tuned operation with the textbook `lax` one, in values and gradients."""

import jax
import numpy as np

from onchip.ops.context import Compute, ForwardContext

PLAIN = ForwardContext(Compute(plain=True), train=True)
QUICK_CODE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_agree(tuned, plain, *arguments, tolerance=1e-5):
    dy = normal(*jax.eval_shape(plain, *arguments).shape, seed=1)

    def with_gradients(function, dy, *arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, *backward(dy.astype(y.dtype))

    both = jax.jit(
        lambda *values: [with_gradients(f, *values) for f in (tuned, plain)],
        compiler_options=QUICK_CODE,
    )
    for found, wanted in zip(*both(dy, *arguments), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        found, wanted = np.float32(found), np.float32(wanted)
        assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()
