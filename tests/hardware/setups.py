"""Small setups for a given target, with blank data."""

import importlib.util

import pytest
from helpers import TINY_CNN, written

from onchip.config import TrainConfig
from onchip.planning.dry_run import blank_dataset, dry_run

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the TPU compiler: pip install 'jax[tpu]'"
)


def setup_for(target, folder, recipe=TINY_CNN, side=8, **settings):
    data = blank_dataset("blank", (side, side, 3), 3, 2000, 10)
    recipe = written(folder / "recipe.toml", recipe)
    return dry_run(TrainConfig(data=data, recipe=recipe, **settings), target)
