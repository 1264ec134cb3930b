"""Compile every built-in recipe for a TPU v5e, and the small ones for the other generations.

Needs `pip install 'jax[tpu]'` and no TPU. Prints a line for each case, and exits 1 if any failed.
A recipe with pretrained weights needs them in the Hugging Face cache, and `keras` needs Keras.
"""

import argparse
import contextlib
import io
import os
import sys
import time

from onchip.benchmarking.prices import tpu_slice
from onchip.config import TrainConfig
from onchip.hardware.chips import memory_bytes
from onchip.planning.dry_run import blank_dataset, blank_phase, dry_run, estimate_run
from onchip.planning.tpu_topology import tpu_topology
from onchip.recipes import load
from onchip.training.memory import BatchSizeFinder, gibibytes

SLICE_FOR_ALL_RECIPES = "v5e-8"
SLICES_FOR_SMALL_RECIPES = ("v2-8", "v3-8", "v4-8", "v6e-4")


def data_for(recipe: str):
    """Blank data of the kind that the recipe is meant for."""
    if recipe.startswith("imagenet"):
        return blank_dataset("imagenet", (375, 500, 3), 1000, 1_281_167, 50_000)
    if recipe.startswith(("photos", "finetune")):
        return blank_dataset("photos", (375, 500, 3), 2, 500, 100)
    return "cifar10" if recipe.startswith("cifar") else "mnist"


def keras_model():
    """The recipe of that name has no model of its own."""
    os.environ["KERAS_BACKEND"] = "jax"
    from keras import Input, Sequential, layers

    inner = layers.Rescaling(1 / 255), layers.Conv2D(8, 3, activation="relu"), layers.Flatten()
    return Sequential([Input((28, 28, 1)), *inner, layers.Dense(10)])


def is_small(recipe: str) -> bool:
    return recipe.startswith("mnist") or recipe in ("fashion-cnn", "fashion-fast")


def compile_case(recipe: str, chip: str, every_program: bool) -> tuple[bool, str]:
    wanted = tpu_slice(chip)
    target = tpu_topology(wanted.generation, wanted.chips)
    model = keras_model() if recipe == "keras" else None
    setup = dry_run(TrainConfig(data=data_for(recipe), recipe=recipe, model=model), target)
    limit = memory_bytes(target)
    need = estimate_run(BatchSizeFinder(setup, limit)).memory
    for schedule in setup.schedules if every_program else ():
        phase = blank_phase(setup, schedule)
        phase.evaluator.compile()
        for length in sorted(phase.dispatch_lengths())[:-1]:
            phase.lower(length).compile()
    used = gibibytes(need.bytes) if need.bytes else "more"
    return need.within(limit), f"{used} of {gibibytes(limit)} a device"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", nargs="+", choices=load.names(), default=load.names())
    parser.add_argument(
        "--chip", nargs="+", help="slices such as v6e-1, in place of the default ones"
    )
    parser.add_argument(
        "--every-program", action="store_true", help="also the evaluation and the single step"
    )
    options = parser.parse_args()
    if unknown := [chip for chip in options.chip or () if not tpu_slice(chip)]:
        parser.error(f"{unknown[0]} is not a TPU slice")
    failures = 0
    for chip in options.chip or (SLICE_FOR_ALL_RECIPES, *SLICES_FOR_SMALL_RECIPES):
        for recipe in options.recipe:
            if not (options.chip or chip == SLICE_FOR_ALL_RECIPES or is_small(recipe)):
                continue
            began = time.perf_counter()
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    fits, detail = compile_case(recipe, chip, options.every_program)
                verdict = "fits" if fits else "TOO LARGE"
            except Exception as error:
                verdict, detail = "FAILED", " ".join(str(error).split())[:300]
            failures += verdict != "fits"
            seconds = time.perf_counter() - began
            print(f"{recipe:24}{chip:8}{verdict:10}{seconds:5.0f} s  {detail}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
