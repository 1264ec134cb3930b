"""Accuracy and time on a set of photos, against PyTorch, fastai and Keras on the same split."""

import argparse
import functools
import math
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.processes import call, train
from benchmarks.report import Report, verdict
from onchip.models.pretrained.source import ModelFiles
from onchip.recipes import load

DEVICES = ("cpu",)
TABLE = "Photos"
FASTAI_MODEL = "resnet18.a1_in1k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="labelled photos")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--fastai-epochs", type=int, default=8, help="the argument of fine_tune")
    parser.add_argument(
        "--cnn-epochs", type=int, default=int(load.load("photos-cnn").phase[0].epochs)
    )
    parser.add_argument("--cnn-seeds", type=int, choices=range(2, 101), default=5, metavar="N")


def run(options: argparse.Namespace, report: Report) -> None:
    report.note(
        "Times run from the start of the process to its exit, with the weights downloaded and "
        "every other cache empty. Accuracies are on test images, by which nothing was chosen."
    )
    for name in options.parts:
        measure, needs = PARTS[name]
        with tempfile.TemporaryDirectory() as scratch:
            report.attempt(name, needs, functools.partial(measure, options, report, Path(scratch)))


def _linear(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    folder, recipe = datasets.as_folders(options.data, scratch / "photos"), load.load("finetune")
    weights = download(recipe.model.pretrained)
    cache = str(scratch / "cache")
    first, second = (train(folder, "--device", "cpu", ONCHIP_CACHE=cache) for _ in range(2))
    arguments = {"folder": folder, "name": weights, "side": recipe.input.size}
    theirs = call("linear_probe.fit", arguments, HF_HUB_OFFLINE="1")
    importing = theirs.seconds - theirs.result["seconds_after_imports"]
    report.note(f"The PyTorch script spent {importing:.1f} s of its time on imports and exit.")
    for name, ours, target in (
        ("first run", first, verdict("1.5x", theirs.seconds >= 1.5 * first.process.seconds)),
        ("second run", second, verdict("5 s", second.process.seconds <= 5)),
    ):
        names = name, "a PyTorch script on the same network"
        accuracies = ours.record["result"]["accuracy"], theirs.result["accuracy"]
        seconds = ours.process.seconds, theirs.seconds
        _add(report, options.data, ours.record["data"]["test"], names, accuracies, seconds, target)


def download(name: str) -> str:
    """Fetch the pretrained model `name` at the revision that onchip uses, and return its folder."""
    files = ModelFiles(name)
    files.file("config.json")
    return str(files.file("model.safetensors").parent)


def _finetune(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    folder = datasets.as_folders(options.data, scratch / "photos")
    download(load.load("finetune").model.pretrained)
    download(f"timm/{FASTAI_MODEL}")
    ours = train(folder, "--device", "cpu", ONCHIP_CACHE=str(scratch / "cache"))
    arguments = {"folder": folder, "model": FASTAI_MODEL, "epochs": options.fastai_epochs}
    theirs = call("with_fastai.fine_tune", arguments, HF_HUB_OFFLINE="1")
    accuracies = ours.record["result"]["accuracy"], theirs.result
    seconds = ours.process.seconds, theirs.seconds
    met = accuracies[0] > accuracies[1] and seconds[0] <= seconds[1] / 3
    names = "no flags", f"fastai's fine_tune({options.fastai_epochs}) on ResNet-18"
    target = verdict("more accurate in a third of the time", met)
    _add(report, options.data, ours.record["data"]["test"], names, accuracies, seconds, target)


def _cnn(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    folder = datasets.as_folders(options.data, scratch / "photos")
    flags = "--recipe", "photos-cnn", "--epochs", options.cnn_epochs, "--device", "cpu"
    scores, times, waited = [], [], 0.0
    for seed in range(options.cnn_seeds):
        ours = train(folder, *flags, "--seed", seed, ONCHIP_CACHE=str(scratch / f"cache{seed}"))
        arguments = {"folder": folder, "epochs": options.cnn_epochs, "seed": seed}
        theirs = call("with_keras.photos_cnn", arguments, KERAS_BACKEND="torch")
        scores.append((ours.record["result"]["accuracy"], theirs.result))
        times.append((ours.process.seconds, theirs.seconds))
        waiting, steps = (ours.record["timing"][f"{part}_s"] for part in ("waiting", "steps"))
        waited = max(waited, waiting / (waiting + steps))
    report.note(f"photos-cnn waited for data at most {waited:.2%} of its steps' time.")
    by_seed = "; ".join(f"{own:.1%} and {other:.1%}" for own, other in scores)
    report.note(f"photos-cnn's row has the means over seeds. onchip and Keras scored {by_seed}.")
    own, other = accuracies = tuple(np.mean(scores, axis=0).tolist())
    margin = 2 * math.sqrt(np.var(scores, axis=0, ddof=1).sum() / len(scores))
    target = verdict(
        f"as accurate, within two standard errors ({margin:.1%})", own >= other - margin
    )
    names = f"photos-cnn, {options.cnn_epochs} epochs", "the same in Keras on PyTorch"
    seconds = tuple(np.mean(times, axis=0).tolist())
    _add(report, options.data, ours.record["data"]["test"], names, accuracies, seconds, target)


def _add(
    report: Report,
    data: str,
    count: int,
    names: tuple[str, str],
    accuracies: tuple[float, float],
    seconds: tuple[float, float],
    target: str,
) -> None:
    own, other = (
        f"{name}: {accuracy:.1%} in {time:,.1f} s"
        for name, accuracy, time in zip(names, accuracies, seconds, strict=True)
    )
    cells = {"data (test images)": f"{Path(data).name} ({count:,})", "onchip": own, "peer": other}
    cells |= {"speed": f"{seconds[1] / seconds[0]:.1f}x", "target": target}
    report.add(TABLE, cells, {"frameworks": names, "accuracy": accuracies, "seconds": seconds})


PARTS = {
    "linear": (_linear, ["torchvision", "transformers"]),
    "finetune": (_finetune, ["fastai", "timm"]),
    "cnn": (_cnn, ["keras", "torch"]),
}
