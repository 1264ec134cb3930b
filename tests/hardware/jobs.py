"""Small jobs for a given target, with blank data."""

import importlib.util

import pytest
from helpers import TINY_CNN, written

from onchip.config import Inputs
from onchip.planning.dry_run import blank_dataset, dry_run
from onchip.recipes.resolve import Flags

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the TPU compiler: pip install 'jax[tpu]'"
)


def job_for(target, folder, recipe=TINY_CNN, side=8, accumulate=1, **flags):
    inputs = Inputs(
        blank_dataset("blank", (side, side, 3), 3, 2000, 10), None, None, None, False, None
    )
    flags = Flags(recipe=str(written(folder / "recipe.toml", recipe)), **flags)
    return dry_run(inputs, flags, target, accumulate).setup
