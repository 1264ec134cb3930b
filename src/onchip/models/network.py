"""The interface between models and the training loop, and its adapter for Flax modules."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onchip.ops.context import Compute, ForwardContext
from onchip.runs.model import Head, Weights
from onchip.runtime.errors import InputError

TRAINING_PASSES = 3
"""A training step costs the forward pass, and as much again for each of the two gradients."""

GATE = "gate"
"""`ForwardContext.gate` is given to `apply` among the state, under this name."""

Extras = dict[str, jax.Array]
Apply = Callable[
    [Weights, Weights, jax.Array, jax.Array | None, bool], tuple[jax.Array, Extras, Weights]
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    apply: Apply
    """(params, state, images, key, train) -> (float32 outputs, extras, new state).

    Extras may hold `features` (the classifier's input), `feature_map` (batch, height, width,
    channel, before global pooling), `auxiliary` logits and a `penalty` to add to the loss.
    """
    init: Callable[[int], tuple[Weights, Weights]]
    """seed -> (params, state), as NumPy arrays."""
    shapes: tuple[Weights, Weights]
    """(params, state) as `jax.ShapeDtypeStruct`s."""
    head: Head
    classifier: str | None = None
    """The dense layer that turns `features` into outputs, if the network ends in one."""
    pack: Callable[[Weights], Weights] = dict
    """params -> params in the layout that `apply` reads fastest. Only for inference: the result
    cannot be trained or saved.
    """

    def check_fit(self, params: Weights, state: Weights) -> None:
        wanted, found = self.shapes[0] | self.shapes[1], params | state
        for name in sorted(wanted.keys() | found.keys()):
            expected, actual = (w[name].shape if name in w else "nothing" for w in (wanted, found))
            if expected != actual:
                raise InputError(
                    f"The weights do not fit the model: for {name}, expected {expected} and found "
                    f"{actual}.",
                    "Use the model and --image-size that these weights were trained with.",
                )


def from_module(module: Any, head: Head, compute: Compute) -> Network:
    """Wrap a module built from `layers`, which is called as `module(images, ctx)`.

    Its `classifier_name` and `pack`, if it has them, become the network's `classifier` and `pack`.
    """
    graph, *groups = nnx.split(module, nnx.Param, ...)
    params, state = ({_name(p): v.get_value() for p, v in nnx.to_flat_state(g)} for g in groups)
    templates = [item for group in groups for item in nnx.to_flat_state(group)]

    def init(seed: int) -> tuple[Weights, Weights]:
        def draw(name: str, spec: Any) -> np.ndarray:
            # A stream for each name: changing one layer leaves the others' weights as they were.
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            return np.asarray(spec.draw(rng, spec.shape), np.float32)

        return {n: draw(n, b) for n, b in params.items()}, {n: draw(n, b) for n, b in state.items()}

    def apply(
        params: Weights, state: Weights, images: jax.Array, key: jax.Array | None, train: bool
    ) -> tuple[jax.Array, Extras, Weights]:
        values = params | state
        variables = {path: type(spec)(values[_name(path)]) for path, spec in templates}
        live = nnx.merge(graph, nnx.from_flat_state(variables))
        ctx = ForwardContext(compute, train, key, gate=values.get(GATE))
        outputs = live(images.astype(compute.dtype), ctx)
        changed = nnx.to_flat_state(nnx.state(live, nnx.Not(nnx.Param)))
        return outputs.astype(jnp.float32), ctx.extras, {_name(p): v[...] for p, v in changed}

    def shapes(specs: Weights) -> Weights:
        return {name: jax.ShapeDtypeStruct(b.shape, jnp.float32) for name, b in specs.items()}

    return Network(
        apply=apply,
        init=init,
        shapes=(shapes(params), shapes(state)),
        head=head,
        classifier=getattr(module, "classifier_name", None),
        pack=functools.partial(module.pack, compute=compute) if hasattr(module, "pack") else dict,
    )


def to_logits(outputs: jax.Array, head: Head) -> jax.Array:
    """A network's outputs as one float32 logit for each class, whatever its head."""
    outputs = outputs.astype(jnp.float32)
    if head == "softmax":
        return jnp.log(jnp.maximum(outputs, 1e-30))
    if head == "sigmoid":
        return jnp.concatenate([jnp.zeros_like(outputs), outputs], axis=-1)
    return outputs


def forward_flops(network: Network, example_shape: tuple[int, ...]) -> int:
    """The arithmetic for one example. `network` must be built with `Compute(plain=True)`."""
    example = jax.ShapeDtypeStruct((1, *example_shape), jnp.float32)
    forward = jax.make_jaxpr(lambda p, s, x: network.apply(p, s, x, jax.random.key(0), True)[0])
    return _count_flops(forward(*network.shapes, example).jaxpr)


def _count_flops(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        shapes = [variable.aval.shape for variable in equation.invars]
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(shapes[0][axis] for axis in contracted)
        elif equation.primitive.name == "conv_general_dilated":
            filters = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
            depth = math.prod(shapes[1]) // filters
        else:
            inner = sum(map(_count_flops, jax.extend.core.jaxprs_in_params(equation.params)))
            total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
            continue
        total += 2 * depth * equation.outvars[0].aval.size
    return total


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
