"""A limit on XLA's CPU loop fusion, which joins whatever it can and has no cost model.

Left alone, it recomputes a layer for every reader of each value, and writes into the flat shape
that a matrix product wants with a division for every value, which stops vectorisation.
`lax.optimization_barrier` is of no use here: the CPU compiler drops it before fusing.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

Function = TypeVar("Function", bound=Callable[..., Any])

sums_across_devices = jax.make_user_context(default_value=False)
"""Set it to True while tracing a program that sums across devices. That turns `no_fusion` off.

XLA's CPU runtime orders the collectives of one computation, but not those inside its calls and
loops. Two devices can then enter different ones first, and wait for each other forever.
"""


def no_fusion(*static: int) -> Callable[[Function], Function]:
    """Keep a function's arguments and results in memory. `static` numbers its other arguments.

    This is only a hint: results are the same if a compiler ignores it.
    """

    def decorate(function: Function) -> Function:
        call = jax.jit(function, static_argnums=static)

        @functools.wraps(function)
        def hinted(*arguments: Any) -> Any:
            if sums_across_devices.value:
                return function(*arguments)
            return set_xla_metadata(call(*arguments), inlineable="false")

        return cast(Function, hinted)

    return decorate


@no_fusion(2)
def product(left: ArrayLike, right: ArrayLike, axes: int) -> jax.Array:
    """Sum over the last `axes` axes of `left` and the first of `right`."""
    return jnp.tensordot(left, right, axes)


def no_fusion_on_cpu(function: Function) -> Function:
    """`no_fusion` for code that also runs on accelerators, whose compilers know what to fuse."""
    hinted = no_fusion()(function)

    @functools.wraps(function)
    def chosen(*arguments: Any) -> Any:
        return jax.lax.platform_dependent(*arguments, cpu=hinted, default=function)

    return cast(Function, chosen)
