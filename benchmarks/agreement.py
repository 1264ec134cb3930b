"""The large models learn as they should: ResNet follows PyTorch, and both recipes overfit."""

import argparse
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.processes import call, train
from benchmarks.report import Report, verdict
from onchip.recipes import load

DEVICES = ("cpu", "gpu")
LOSS_STEPS, LOSS_BATCH, LOSS_SIDE = 20, 16, 96
TOLERANCE = 0.01


class Overfit(NamedTuple):
    side: int
    images: int
    batch: int
    steps: int
    rate: float


OVERFITS = {
    "imagenet-resnet50": {
        "cpu": Overfit(64, 16, 16, 40, 0.02),
        "gpu": Overfit(224, 128, 128, 300, 0.03),
    },
    # The auxiliary head needs the full size.
    "imagenet-inception-v3": {
        "cpu": Overfit(299, 8, 8, 30, 0.02),
        "gpu": Overfit(299, 128, 128, 400, 0.03),
    },
}
PARTS = ("loss", *OVERFITS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="labelled images, of which few are used")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--resnet", choices=("resnet18", "resnet50"), default="resnet18")
    parser.add_argument("--steps", type=int, help="in place of each part's own")


def run(options: argparse.Namespace, report: Report) -> None:
    def attempt(part: str) -> None:
        measure = _loss if part == "loss" else functools.partial(_overfit, part)
        needs = ["timm"] * (part == "loss")
        with tempfile.TemporaryDirectory() as scratch:
            report.attempt(part, needs, functools.partial(measure, options, report, Path(scratch)))

    # On a GPU nearly all the time is spent compiling, which the parts can do side by side.
    with ThreadPoolExecutor(len(PARTS) if options.device == "gpu" else 1) as pool:
        list(pool.map(attempt, options.parts))
    if options.device == "gpu" and len(options.parts) > 1:
        report.note("The parts shared the GPU, so their images/s may be too low.")


def _loss(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    steps = options.steps or LOSS_STEPS
    pixels, labels = datasets.some_images(options.data, 4 * LOSS_BATCH, LOSS_SIDE)
    rows = np.arange(steps * LOSS_BATCH) % len(labels)
    np.savez(scratch / "batches.npz", pixels=pixels[rows], labels=labels[rows])
    arguments = {"folder": scratch, "name": options.resnet, "device": options.device}
    arguments["batch"] = LOSS_BATCH
    theirs, reordered = np.array(call("torch_runs.resnet_losses", arguments).result)
    ours = np.array(call("with_onchip.resnet_losses", arguments, **_SHARING).result)
    gap, noise = np.abs(ours / theirs - 1), np.abs(reordered / theirs - 1)
    cells = {
        "model": f"{options.resnet}, {steps} steps in float32",
        "onchip's loss": f"{ours[0]:.4f} to {ours[-1]:.4f}",
        "PyTorch's": f"{theirs[0]:.4f} to {theirs[-1]:.4f}",
        "first gap": f"{gap[0]:.1e}",
        "largest gap": f"{gap.max():.1e}",
        "between PyTorch's two layouts": f"{noise.max():.1e}",
        "target": verdict(f"within {TOLERANCE:.0%}", gap.max() <= TOLERANCE),
    }
    losses = {"onchip": ours.tolist(), "nchw": theirs.tolist(), "channels-last": reordered.tolist()}
    report.add("Loss from the same weights and batches", cells, losses)


def _overfit(recipe: str, options: argparse.Namespace, report: Report, scratch: Path) -> None:
    how = OVERFITS[recipe][options.device]
    steps = options.steps or how.steps
    pixels, labels = datasets.some_images(options.data, how.images, how.side)
    np.savez(scratch / "few.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    # The recipe ends in its phase. An epoch is one step here, too often to evaluate.
    (scratch / "recipe.toml").write_text(f"{load.read(recipe)}evaluate_every = {steps}\n")
    flags = ["--recipe", scratch / "recipe.toml", "--augment", "none", "--device", options.device]
    flags += ["--epochs", steps, "--batch-size", min(how.batch, len(labels)), "--lr", how.rate]
    trained = train(scratch / "few.npz", *flags, "--image-size", how.side, **_SHARING)
    first, *_, last = (row for row in trained.rows if row["split"] == "train")
    record = trained.record
    cells = {
        "recipe": recipe,
        "images, steps": f"{len(labels)} of {how.side} px, {steps}",
        "loss": f"{first['loss']:.2f} to {last['loss']:.2f}",
        "training accuracy": f"{last['accuracy']:.0%}",
        "saved model on the same images": f"{record['result']['accuracy']:.0%}",
        "images/s": f"{record['timing']['images_per_s']:,.1f}",
        "target": verdict("all correct", last["accuracy"] == 1),
    }
    report.add(
        "Overfitting a small set", cells, {"rows": trained.rows, "receipt": record["receipt"]}
    )


_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
