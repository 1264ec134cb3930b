"""What a step is built for."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import jax

Platform = Literal["cpu", "gpu", "tpu"]
Precision = Literal["float32", "bfloat16", "float16"]


@dataclasses.dataclass(frozen=True)
class Target:
    """Devices of one platform, real or compile-only, and the precision to compute in."""

    platform: Platform
    precision: Precision
    devices: tuple[jax.Device, ...]
    notes: tuple[str, ...] = ()

    @property
    def first_local(self) -> Target:
        """Only the first of the devices that belongs to this host."""
        import jax

        device = next(d for d in self.devices if d.process_index == jax.process_index())
        return dataclasses.replace(self, devices=(device,))

    @property
    def mesh(self) -> jax.sharding.Mesh:
        import jax
        import numpy as np

        return jax.sharding.Mesh(
            np.array(self.devices), ("batch",), axis_types=(jax.sharding.AxisType.Auto,)
        )

    @property
    def replicated(self) -> jax.sharding.NamedSharding:
        """A whole copy on every device."""
        return self._sharding()

    @property
    def batched(self) -> jax.sharding.NamedSharding:
        """The first axis split over the devices."""
        return self._sharding("batch")

    def _sharding(self, *axes: str) -> jax.sharding.NamedSharding:
        import jax

        return jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec(*axes))
