"""The device and precision that a network is built for, and the state of one forward pass."""

import dataclasses

import jax

from onchip.hardware.target import Target
from onchip.ops.fused import cpus


@dataclasses.dataclass(frozen=True)
class Compute:
    """Operations choose their algorithm from this and from shapes, never from JAX's backend."""

    platform: str = "cpu"
    dtype: str = "float32"
    plain: bool = False
    """Use only the standard `lax` operations: for exports, FLOP counts and reference results."""
    single_device: bool = False
    """The program runs on exactly one device, so it may call kernels that cannot be sharded."""
    frozen_statistics: bool = False
    """In training, BatchNorm uses its stored mean and variance, and leaves them unchanged."""
    blocks: cpus.Precision = "float32"
    """What a CPU's transformer blocks multiply in, while `dtype` is float32. int8 cannot train."""

    @classmethod
    def on(cls, target: Target) -> "Compute":
        single = len(target.devices) == 1
        if (target.platform, target.precision) == ("cpu", "bfloat16"):
            return cls(single_device=single, blocks="bfloat16")
        return cls(target.platform, target.precision, single_device=single)

    @classmethod
    def for_frozen_features(cls, target: Target, architecture: str) -> "Compute":
        """Choose the fastest way to compute features that a classifier will be fitted on.

        Args:
            target: The devices, with the precision that they would otherwise use.
            architecture: The network's, as its card names it.

        Returns:
            int8 blocks for a ViT on the fused kernels, and otherwise `Compute.on(target)`.
        """
        usual = cls.on(target)
        suited = architecture in ("vit", "ensemble") and usual.fused_cpu
        return dataclasses.replace(usual, blocks="int8") if suited else usual

    @property
    def precision(self) -> str:
        """The name of the type that most of the arithmetic is in."""
        return self.dtype if self.blocks == "float32" else self.blocks

    @property
    def tuned_for_cpu(self) -> bool:
        """Whether to use the fused kernels or, where they cannot run, the rewrites in JAX."""
        return (self.platform, self.dtype) == ("cpu", "float32") and not self.plain

    @property
    def fused_cpu(self) -> cpus.Cpu | None:
        """The processor to generate fused kernels for, or None where they cannot be used."""
        return cpus.best() if self.tuned_for_cpu and self.single_device else None

    @property
    def block_cpu(self) -> cpus.Cpu | None:
        """`fused_cpu`, for the matrix products of transformer blocks."""
        cpu = self.fused_cpu
        return cpu and cpu.with_precision(self.blocks)


@dataclasses.dataclass
class ForwardContext:
    """One forward pass. Layers draw keys from it and leave side results in `extras`."""

    compute: Compute
    train: bool = False
    key: jax.Array | None = None
    gate: jax.Array | None = None
    """Ones, one for each pixel, by which a ViT scales its patches. Their gradient is a heat map."""
    extras: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    _draws: int = 0

    @property
    def updates_statistics(self) -> bool:
        return self.train and not self.compute.frozen_statistics

    def next_key(self) -> jax.Array:
        assert self.key is not None, "a training pass needs a key"
        self._draws += 1
        return jax.random.fold_in(self.key, self._draws)
