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
    bfloat16_blocks: bool = False
    """What bfloat16 means on a CPU: transformer blocks multiply in it, and `dtype` is float32."""

    @classmethod
    def on(cls, target: Target) -> "Compute":
        single = len(target.devices) == 1
        if (target.platform, target.precision) == ("cpu", "bfloat16"):
            return cls(single_device=single, bfloat16_blocks=True)
        return cls(target.platform, target.precision, single_device=single)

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
        return cpu.with_bfloat16() if cpu and self.bfloat16_blocks else cpu


@dataclasses.dataclass
class ForwardContext:
    """One forward pass. Layers draw keys from it and leave side results in `extras`."""

    compute: Compute
    train: bool = False
    key: jax.Array | None = None
    extras: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    _draws: int = 0

    @property
    def updates_statistics(self) -> bool:
        return self.train and not self.compute.frozen_statistics

    def next_key(self) -> jax.Array:
        assert self.key is not None, "a training pass needs a key"
        self._draws += 1
        return jax.random.fold_in(self.key, self._draws)
