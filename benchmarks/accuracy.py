"""Time to a test accuracy: onchip's fast recipes against the classic ones in PyTorch and Keras."""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.processes import Trained, call, train
from benchmarks.report import Report, verdict
from benchmarks.worker import Worker
from onchip.recipes import load

DEVICES = ("cpu",)
TABLE = "Time to accuracy"
PEER_LIMIT = 600
WHOLE = {"cifar10-fast": "cifar", "fashion-long": "fashion"}
"""Recipes that have no peer and are run to their end, with the option that names their data."""


class Attempt(NamedTuple):
    seconds: float
    """To the first evaluation at the target, or else to the last."""
    accuracy: float | None
    reached: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, *WHOLE], default=list(PARTS))
    parser.add_argument("--cifar", default="cifar10", metavar="DATA")
    parser.add_argument("--mnist", default="mnist", metavar="DATA")
    parser.add_argument("--fashion", default="fashion-mnist", metavar="DATA")
    parser.add_argument("--seeds", type=int, default=3, help="runs of onchip")
    parser.add_argument("--peer-seeds", type=int, default=1, help="of PyTorch; 0 skips the peers")
    parser.add_argument(
        "--keras-epochs",
        type=float,
        default=load.load("fashion-cnn").phase[0].epochs,
        help="what fashion-cnn needs to reach the target (default: its full length)",
    )
    parser.add_argument("--max-steps", type=int, help="cut every run short, to try the suite")


def run(options: argparse.Namespace, report: Report) -> None:
    for name in options.parts:
        measure = _whole if name in WHOLE else _compare
        needs = [PARTS[name].library] if name in PARTS and options.peer_seeds else []
        report.attempt(name, needs, functools.partial(measure, name, options, report))


def _seeds(recipe: str, data: Path, options: argparse.Namespace) -> Iterator[Trained]:
    for seed in range(options.seeds):
        flags = ["--recipe", recipe, "--device", "cpu", "--seed", seed]
        flags += ["--max-steps", options.max_steps] if options.max_steps else []
        yield train(data, *flags, ONCHIP_CACHE=str(data.parent / str(seed)))


def _whole(recipe: str, options: argparse.Namespace, report: Report) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = datasets.as_npz(getattr(options, WHOLE[recipe]), Path(scratch) / "data.npz")
        runs = list(_seeds(recipe, data, options))
    seconds = [run.process.seconds for run in runs]
    scores = [run.record["result"]["accuracy"] for run in runs]
    cells = {
        "recipe": recipe,
        "test accuracy": ", ".join(f"{score:.2%}" for score in scores),
        "seconds to exit": ", ".join(f"{time:,.0f}" for time in seconds),
    }
    report.add("Whole runs, with empty caches", cells, {"seconds": seconds, "accuracy": scores})


def _compare(name: str, options: argparse.Namespace, report: Report) -> None:
    report.note(
        "The clock runs from the start of the process, with an empty compile cache, to the first "
        "evaluation at the target. It is paused during evaluations. Times are medians over seeds."
    )
    part = PARTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        data = datasets.as_npz(getattr(options, name), Path(scratch) / "data.npz")
        runs = _seeds(part.recipe, data, options)
        ours = [first_at(part.target, evaluations(trained)) for trained in runs]
        theirs = part.peer(data, part.target, options, report) if options.peer_seeds else []
    cells = {
        "data, accuracy": f"{name}, {part.target:.1%}",
        "onchip": f"{part.recipe}: {_words(ours)}",
    }
    if theirs:
        # A peer that missed needs at least the time it took, so the ratio is then a lower bound.
        ratio = statistics.median(attempt.seconds for attempt in theirs) / median(ours)
        bound = "over " * math.isinf(median(theirs))
        cells["peer"] = f"{part.title}: {_words(theirs)}"
        cells["ratio"] = f"{bound}{ratio:.1f}x" if ratio else ""
        cells["target"] = verdict("10x", ratio >= 10)
    attempts = {"onchip": ours, part.library: theirs}
    report.add(TABLE, cells, {who: [a._asdict() for a in own] for who, own in attempts.items()})


def evaluations(trained: Trained) -> list[tuple[float, float]]:
    """The seconds and test accuracy of each. A run records only the sum of their durations."""
    rows = [row for row in trained.rows if row["split"] != "train"]
    paused = trained.record["timing"]["evaluation_s"]
    if rows[-1]["split"] != "test":
        return [(rows[-1]["seconds"], trained.record["result"]["accuracy"])]
    return [
        (row["seconds"] - paused * done / len(rows), row["accuracy"])
        for done, row in enumerate(rows, start=1)
    ]


def first_at(target: float, scores: list[tuple[float, float]]) -> Attempt:
    seconds, accuracy = next((score for score in scores if score[1] >= target), scores[-1])
    return Attempt(seconds, accuracy, accuracy >= target)


def median(attempts: list[Attempt]) -> float:
    """A miss counts as for ever."""
    return statistics.median(a.seconds if a.reached else math.inf for a in attempts)


def _words(attempts: list[Attempt]) -> str:
    scores = ", ".join(f"{a.accuracy:.2%}" for a in attempts if a.accuracy is not None)
    if math.isinf(seconds := median(attempts)):
        return f"missed in {statistics.median(a.seconds for a in attempts):,.1f} s ({scores})"
    return f"{seconds:,.1f} s ({scores or 'scaled'})"


def _lenet(data: Path, target: float, options: argparse.Namespace, _: Report) -> list[Attempt]:
    attempts = []
    for seed in range(options.peer_seeds):
        arguments = {"data": data, "target": target, "seed": seed, "limit": options.max_steps}
        process = call("torch_runs.lenet", arguments)
        scores = [(moment - process.started, accuracy) for moment, accuracy in process.result]
        attempts.append(first_at(target, scores))
    return attempts


def _scaled(data: Path, _: float, options: argparse.Namespace, report: Report) -> list[Attempt]:
    batch, attempts = load.load("fashion-cnn").phase[0].batch_size, []
    with np.load(data) as arrays:
        images = options.keras_epochs * len(arrays["y_train"])
    for backend in ("jax", "torch"):
        with contextlib.closing(
            Worker(f"keras:{backend}", "fashion-cnn", "cpu", batch, {})
        ) as peer:
            startup = peer.answer(PEER_LIMIT)["ready_s"]
            rate = max(peer.measure(1, PEER_LIMIT) for _ in range(2))
        attempts.append(Attempt(startup + (images - batch) / rate, None, True))
    report.note(
        f"Keras was not run to the end: its time is its start-up and {options.keras_epochs:g} "
        "epochs at the speed of the faster of two timed turns, on the faster of JAX and PyTorch."
    )
    return [min(attempts)]


class Part(NamedTuple):
    recipe: str
    target: float
    library: str
    title: str
    peer: Any


PARTS = {
    "mnist": Part("mnist-fast", 0.992, "torch", "mnist-lenet in PyTorch", _lenet),
    "fashion": Part("fashion-fast", 0.924, "keras", "fashion-cnn in Keras", _scaled),
}
