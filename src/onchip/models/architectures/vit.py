"""The Vision Transformer (Dosovitskiy et al., 2020).

Also in the forms of DINOv2 (Oquab et al., 2023), with registers (Darcet et al., 2024), and of
SigLIP's image tower (Zhai et al., 2023).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onchip.core.validation import from_dict
from onchip.models.initializers import constant, truncated_normal
from onchip.models.layers import Backbone, Conv, Dense, LayerNorm, weight
from onchip.models.network import from_module
from onchip.ops import transformer
from onchip.ops.context import Compute, ForwardContext
from onchip.ops.fused import matmul
from onchip.ops.fused.functions import Gelu
from onchip.runs.model import Model, ModelCard, Weights
from onchip.runtime.errors import InputError, require

LIMITS = {"width": 8192, "depth": 128, "heads": 128, "mlp_width": 65_536, "patch": 64, "grid": 256}
FUSED_ATTENTION_TOKENS = 128
"""Below this, the attention scores are smaller than the MLP's activations, and cheap to store."""
MAX_REGISTERS = 64
OFFERED_BLOCKS = 4
GATED_DEPTH = 0.75
"""Heat maps come from this share of the blocks in. Later, every patch tells of the whole image."""

small = truncated_normal(0.02)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults are ViT-S/16."""

    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    patch: int = 16
    grid: int = 14
    """The side, in patches, of the stored position embeddings. Other sizes interpolate them."""
    antialias: bool = False
    """Interpolate positions as timm does, not as transformers does."""
    layer_scale: float | None = None
    """Scale each residual branch by a learned gain per channel, which starts at this value."""
    epsilon: float = 1e-6
    gelu: Gelu = "exact"
    class_token: bool = True
    registers: int = 0
    """Learned tokens that have no position, and that no feature reads."""
    attention_pool: bool = False
    """End in SigLIP's attention pooling, whose result is the part "embedding"."""
    pool: Literal["token", "token+mean"] = "token"
    """The features: the class token, or it beside the mean of the patches."""
    features: tuple[str, ...] | None = None
    """In place of `pool`: the parts to concatenate, such as "3.token", "6.mean" or "12.max". They
    are the class token, and the mean and maximum of the patches, after that block (counted from 1)
    and the final norm.
    """
    tiles: bool = False
    """Average the features of the picture at half its size with those of its four quarters."""

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            require(1 <= value <= limit, name, value, f"from 1 to {limit}")
        require(self.width % self.heads == 0, "heads", self.heads, "a divisor of width")
        require(self.epsilon > 0, "epsilon", self.epsilon, "above 0")
        registers = self.registers
        require(0 <= registers <= MAX_REGISTERS, "registers", registers, f"0 to {MAX_REGISTERS}")
        known = self.parts_at(range(1, self.depth + 1))
        require(
            len(set(self.parts).intersection(known)) == len(self.parts) > 0,
            "features",
            list(self.parts),
            f"a list of different parts, such as {', '.join(self.parts_at([self.depth]))}",
        )

    @property
    def parts(self) -> tuple[str, ...]:
        """What the classifier reads, in order."""
        if self.features is not None:
            return self.features
        return tuple(f"{self.depth}.{pooling}" for pooling in self.pool.split("+"))

    def parts_at(self, blocks: Iterable[int]) -> list[str]:
        """Every part of these blocks, and the embedding if there is one."""
        poolings = ("token", "mean", "max") if self.class_token else ("mean", "max")
        parts = [f"{block}.{pooling}" for block in blocks for pooling in poolings]
        return parts + ["embedding"] * self.attention_pool

    def locate(self, part: str) -> tuple[int, str]:
        """The block that a part comes from, counted from 1, and its pooling."""
        block, _, pooling = part.rpartition(".")
        return int(block or self.depth), pooling


def options_of(card: ModelCard) -> Options:
    return from_dict(Options, card.options, "The model")


def feature_parts(card: ModelCard) -> list[str]:
    """List the parts that are worth computing, to choose a classifier's features from.

    Args:
        card: A ViT's.

    Returns:
        Each pooling that the network has, at four evenly spaced blocks that include the last.
    """
    options = options_of(card)
    blocks = {math.ceil(options.depth * (n + 1) / OFFERED_BLOCKS) for n in range(OFFERED_BLOCKS)}
    return options.parts_at(sorted(blocks))


def with_features(model: Model, parts: Sequence[str]) -> Model:
    """Make a ViT's classifier read other features.

    Args:
        model: A ViT.
        parts: The new value of the option `features`.

    Returns:
        The model without the layers that no part needs, and with zeros in its classifier.
    """
    options = dataclasses.replace(options_of(model.card), features=tuple(parts))
    changes = {
        "features": list(parts),
        "depth": max(options.locate(part)[0] for part in parts),
        "attention_pool": "embedding" in parts,
    }
    others = {name: value for name, value in model.card.options.items() if name != "pool"}
    card = dataclasses.replace(model.card, options=others | changes)
    # Tiles change no weight, and the size that they suit may not have been set yet.
    whole = dataclasses.replace(card, options=card.options | {"tiles": False})
    shapes, _ = from_module(ViT(whole), card.head, Compute()).shapes
    params = {
        name: np.zeros(like.shape, np.float32) if "classifier." in name else model.params[name]
        for name, like in shapes.items()
    }
    return Model(card, params, model.state)


class Branch(nnx.Module):
    """A residual branch: a norm and two dense layers, with attention or GELU between them."""

    def __init__(self, options: Options, expanded: int, hidden: int, heads: int | None) -> None:
        self.heads, self.gelu = heads, options.gelu
        self.norm = LayerNorm(options.width, options.epsilon)
        self.expand = Dense(options.width, expanded, kernel=small)
        self.project = Dense(hidden, options.width, kernel=small)
        start = options.layer_scale
        self.gain = None if start is None else weight((options.width,), constant(start))

    def __call__(self, x: jax.Array, ctx: ForwardContext, queries: int | None = None) -> jax.Array:
        """The new values of the first `queries` tokens, or of all."""
        batch, tokens, _ = x.shape
        queries = queries or tokens
        if ctx.compute.tuned_for_cpu:
            cpu = ctx.compute.block_cpu
            config = transformer.BranchConfig(
                cpu, self.norm.epsilon, self.heads, queries, self.gelu
            )
            return transformer.branch(x, self._weights(), config)
        hidden = self.expand(self.norm(x, ctx), ctx)
        if self.heads is None:
            hidden = gelu(hidden, self.gelu)
        else:
            qkv = hidden.reshape(batch, tokens, 3, self.heads, -1)
            hidden = attend(qkv[:, :queries, 0], qkv[:, :, 1], qkv[:, :, 2], ctx.compute)
        y = self.project(hidden.reshape(batch, queries, -1), ctx)
        return x[:, :queries] + (y if self.gain is None else y * self.gain[...].astype(y.dtype))

    def _weights(self) -> transformer.BranchWeights:
        norm, expand, project = self.norm, self.expand, self.project
        named = norm.scale, norm.bias, expand.kernel, expand.bias, project.kernel, project.bias
        gain = jnp.ones_like(project.bias[...]) if self.gain is None else self.gain[...]
        return transformer.BranchWeights._make([*(own[...] for own in named), gain])


class Block(nnx.Module):
    def __init__(self, options: Options) -> None:
        self.attention = Branch(options, 3 * options.width, options.width, options.heads)
        self.mlp = Branch(options, options.mlp_width, options.mlp_width, None)

    def __call__(self, x: jax.Array, ctx: ForwardContext, queries: int | None = None) -> jax.Array:
        """The new values of the first `queries` tokens, each of which attends to all."""
        return self.mlp(self.attention(x, ctx, queries), ctx)


class AttentionPool(nnx.Module):
    """One learned query attends to the patches, and an MLP follows."""

    def __init__(self, options: Options) -> None:
        self.heads = options.heads
        self.probe = weight((options.width,), small)
        self.expand = Dense(options.width, 3 * options.width, kernel=small)
        self.project = Dense(options.width, options.width, kernel=small)
        self.mlp = Branch(options, options.mlp_width, options.mlp_width, None)

    def __call__(self, grid: jax.Array, ctx: ForwardContext) -> jax.Array:
        """The embedding of a `grid` of patches.

        With one query, no patch needs a key or a value of its own: the query is multiplied by the
        keys' kernel, and the values' kernel comes after the weighted mean. The keys' bias adds the
        same to every score, so it changes nothing.
        """
        batch, *_, width = grid.shape
        patches = grid.reshape(batch, -1, width)
        kernels = self.expand.kernel[...].reshape(width, 3, self.heads, -1)
        biases = self.expand.bias[...].reshape(3, self.heads, -1)
        query = (self.probe[...][:, None, None] * kernels[:, 0]).sum(0) + biases[0]
        scoring = (kernels[:, 1] * query).sum(-1) / math.sqrt(width // self.heads)
        scores = jnp.matmul(patches, scoring.astype(grid.dtype), preferred_element_type=jnp.float32)
        shares = jax.nn.softmax(scores.swapaxes(1, 2)).astype(grid.dtype)
        to_values = kernels[:, 2].astype(grid.dtype)
        values = jnp.einsum("bhw,whc->bhc", shares @ patches, to_values)
        values += biases[2].astype(grid.dtype)
        return self.mlp(self.project(values.reshape(batch, 1, width), ctx), ctx)[:, 0]


def attend(query: jax.Array, key: jax.Array, value: jax.Array, compute: Compute) -> jax.Array:
    """Attention on (batch, token, head, channel) arrays, with its softmax in float32."""
    if _suits_cudnn(query, compute):
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    scores = jnp.einsum("bqhc,bkhc->bhqk", query, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores / math.sqrt(query.shape[-1]))
    return jnp.einsum("bhqk,bkhc->bqhc", weights.astype(value.dtype), value)


def _suits_cudnn(query: jax.Array, compute: Compute) -> bool:
    """cuDNN's fused attention needs Ampere or later, as bfloat16 does."""
    _, tokens, _, channels = query.shape
    ampere = (compute.platform, compute.dtype) == ("gpu", "bfloat16") and not compute.plain
    return ampere and tokens >= FUSED_ATTENTION_TOKENS and channels % 8 == 0 and channels <= 128


def gelu(x: jax.Array, form: Gelu = "exact") -> jax.Array:
    """`jax.nn.gelu` uses `erfc`, which costs several times as much as `erf`."""
    wide = x.astype(jnp.float32)
    if form == "exact":
        return (wide * (0.5 + 0.5 * jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)
    # In this order of operations, ONNX Runtime fuses them into one.
    curve = jnp.tanh((wide + wide**3 * 0.044715) * math.sqrt(2 / math.pi))
    return (wide * 0.5 * (curve + 1)).astype(x.dtype)


def bicubic(stored: int, wanted: int, antialias: bool) -> np.ndarray:
    """The (wanted, stored) matrix of PyTorch's bicubic resize along one axis."""
    ratio = stored / wanted
    centres = (np.arange(wanted)[:, None] + 0.5) * ratio - 0.5
    if antialias:
        weights = _cubic((np.arange(stored) - centres) / max(ratio, 1), -0.5)
        return weights / weights.sum(1, keepdims=True)
    taps = np.arange(-2, stored + 2)
    return _cubic(taps - centres, -0.75) @ np.eye(stored)[taps.clip(0, stored - 1)]


def _cubic(offset: np.ndarray, slope: float) -> np.ndarray:
    d = np.abs(offset)
    near = ((slope + 2) * d - (slope + 3)) * d * d + 1
    return np.select([d <= 1, d < 2], [near, slope * (((d - 5) * d + 8) * d - 4)])


def _views(x: jax.Array) -> jax.Array:
    """Five images for each: itself at half its size, and then its quarters row by row."""
    batch, height, width, channels = x.shape
    half = (height // 2, width // 2, channels)
    whole = jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    quarters = x.reshape(batch, 2, half[0], 2, -1).swapaxes(2, 3).reshape(batch, 4, -1)
    return jnp.concatenate([whole.reshape(batch, 1, -1), quarters], 1).reshape(-1, *half)


def _of_views(values: jax.Array, is_max: bool) -> jax.Array:
    """A part of each image, from those of its `_views`."""
    values = values.reshape(-1, 5, values.shape[-1])
    return (values[:, 0] + (values[:, 1:].max(1) if is_max else values[:, 1:].mean(1))) / 2


def _gated(x: jax.Array, gate: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The tokens `x`, with each patch's difference from their mean scaled by its part of `gate`."""
    batch, rows, columns, _ = shape
    gains = gate.reshape(batch, rows, -1, columns, gate.shape[2] // columns).mean((2, 4))
    patches = x[:, -rows * columns :]
    mean = patches.mean(1, keepdims=True)
    patches = mean + (patches - mean) * gains.reshape(batch, -1, 1).astype(x.dtype)
    return jnp.concatenate([x[:, : -rows * columns], patches], 1)


class ViT(Backbone):
    def __init__(self, card: ModelCard) -> None:
        self.options = options = options_of(card)
        height, width, channels = card.preprocess.shape
        patch, unit = options.patch, options.patch * (1 + options.tiles)
        if height % unit or width % unit:
            raise InputError(
                f"This model cuts images into patches of {patch} pixels, "
                f"which do not fill {'a quarter of ' * options.tiles}{width}x{height}.",
                f"Use a multiple of {unit}, such as --image-size {-(-height // unit) * unit}.",
            )
        self.patches = Conv(channels, options.width, (patch, patch), stride=patch, kernel=small)
        self.token = weight((options.width,), small) if options.class_token else None
        registers = options.registers
        self.registers = weight((registers, options.width), small) if registers else None
        self.positions = weight((options.class_token + options.grid**2, options.width), small)
        self.blocks = nnx.List(Block(options) for _ in range(options.depth))
        self.norm = LayerNorm(options.width, options.epsilon)
        self.pooling = AttentionPool(options) if options.attention_pool else None
        super().__init__(card, options.width * len(options.parts))

    def __call__(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        if self.options.tiles:
            gate = None if ctx.gate is None else _views(ctx.gate)
            pairs = zip(self.options.parts, self._parts(_views(x), gate, ctx)[0], strict=True)
            parts = [_of_views(part, name.endswith("max")) for name, part in pairs]
        else:
            parts, grids = self._parts(x, ctx.gate, ctx)
            ctx.extras["feature_map"] = jnp.concatenate(grids, -1)
        return self.classify(jnp.concatenate(parts, -1), ctx)

    def _parts(
        self, x: jax.Array, gate: jax.Array | None, ctx: ForwardContext
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Each part of the features, and the patches after each block that has a part."""
        patches = self._embed(x, ctx)
        x = self._with_tokens(patches)
        skipped = self.options.class_token + self.options.registers
        parts = [self.options.locate(part) for part in self.options.parts]
        found, grids = {}, []
        for number, block in enumerate(self.blocks, start=1):
            before, x = x, block(x, ctx)
            if gate is not None and number == max(1, math.floor(GATED_DEPTH * len(self.blocks))):
                x = _gated(x, gate, patches.shape)
            poolings = [pooling for at, pooling in parts if at == number]
            if not poolings:
                continue
            grids.append(self.norm(x, ctx)[:, skipped:].reshape(patches.shape))
            # Computed separately, so that the compiler drops `x` unless the map is used.
            alone = poolings == ["token"] and number == self.options.depth
            first = block(before, ctx, queries=1) if alone else x[:, :1]
            for pooling in poolings:
                found[number, pooling] = self._pool(pooling, first, grids[-1], ctx)
        return [found[part] for part in parts], grids

    def _pool(
        self, pooling: str, first: jax.Array, grid: jax.Array, ctx: ForwardContext
    ) -> jax.Array:
        if pooling == "token":
            return self.norm(first, ctx)[:, 0]
        if pooling in ("mean", "max"):
            return grid.mean((1, 2)) if pooling == "mean" else grid.max((1, 2))
        assert self.pooling is not None
        return self.pooling(grid, ctx)

    def _with_tokens(self, patches: jax.Array) -> jax.Array:
        """The sequence: the class token, the registers and the patches."""
        batch, width = len(patches), self.options.width
        learned = [] if self.token is None else [self.token[...] + self.positions[:1]]
        learned += [] if self.registers is None else [self.registers[...]]
        tokens = [jnp.broadcast_to(t.astype(patches.dtype), (batch, *t.shape)) for t in learned]
        return jnp.concatenate([*tokens, patches.reshape(batch, -1, width)], 1)

    def pack(self, params: Weights, compute: Compute) -> Weights:
        """`params` with the blocks' kernels in the layout of a CPU's matrix product."""
        if not compute.tuned_for_cpu:
            return params
        packed = dict(params)
        for number, branch in itertools.product(range(len(self.blocks)), ("attention", "mlp")):
            at = f"blocks.{number}.{branch}."
            layers = "norm.scale norm.bias expand.kernel expand.bias project.kernel project.bias"
            gain = params.get(at + "gain", np.ones(self.options.width, np.float32))
            weights = transformer.BranchWeights._make(
                [*(params[at + n] for n in layers.split()), gain]
            )
            kernels = transformer.pack(compute.block_cpu, weights)
            packed[at + "expand.kernel"], packed[at + "project.kernel"] = kernels
        return packed

    def _embed(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        """Patches do not overlap, so their convolution is one matrix product."""
        patch, side = self.options.patch, self.options.grid
        batch, rows, columns = len(x), x.shape[1] // patch, x.shape[2] // patch
        cut = x.reshape(batch, rows, patch, columns, -1).swapaxes(2, 3)
        kernel = self.patches.kernel[...].astype(x.dtype).reshape(-1, self.options.width)
        positions = self.positions[-side * side :].reshape(side, side, -1)
        if (rows, columns) != (side, side):
            down, across = (bicubic(side, n, self.options.antialias) for n in (rows, columns))
            # In this order of axes, neither product needs a transposed copy.
            product = functools.partial(jnp.matmul, precision="highest")
            positions = product(down, positions.reshape(side, -1)).reshape(rows, side, -1)
            positions = product(np.broadcast_to(across, (rows, *across.shape)), positions)
        assert self.patches.bias is not None
        offset = (positions + self.patches.bias[...]).astype(x.dtype)
        cut, cpu = cut.reshape(batch, rows, columns, -1), ctx.compute.fused_cpu
        return (matmul.dense(cut, kernel, cpu) if cpu else cut @ kernel) + offset
