"""Whether the limits of --max-error and --max-missed hold on test images, and how drift is told."""

import argparse
import collections
import tempfile
from pathlib import Path

import numpy as np

import onchip
from benchmarks import datasets
from benchmarks.report import Report
from onchip.runtime import drift
from onchip.runtime.images import inputs

DEVICES = ("cpu",)
BATCH, DRAWS, DARKER = 50, 100, 0.6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="+", help="labelled images")
    parser.add_argument("--max-error", type=float, default=0.1)
    parser.add_argument("--max-missed", type=float, default=0.15, help="of the commonest class")


def run(options: argparse.Namespace, report: Report) -> None:
    for data in options.data:
        with tempfile.TemporaryDirectory() as scratch:
            folder = datasets.as_folders(data, Path(scratch, "images"))
            sizes = collections.Counter(path.parent.name for path in folder.glob("train/*/*"))
            commonest = sizes.most_common(1)[0][0]
            first = _decision(folder, "max_error", options.max_error)
            second = _decision(folder, "max_missed", {commonest: options.max_missed})
            found = _drift(folder, Path(scratch))
        cells = {
            "data": Path(data).stem,
            "automated": f"{first['automated']:.0%}",
            "wrong": "-" if first["error"] is None else f"{first['error']:.1%}",
            "automated, by missed": f"{second['automated']:.0%}",
            "missed": f"{second['missed'][commonest]:.1%}",
            "false alarms": f"{found['false_alarms']:.0%}",
            "darker": "told" if found["darker"] else "missed",
        }
        report.add("Decisions", cells, {"max_error": first, "max_missed": second, **found})


def _decision(folder: Path, name: str, limit: object) -> dict:
    return onchip.train(folder, out=folder.with_name(name), device="cpu", **{name: limit})[
        "decision"
    ]


def _drift(folder: Path, scratch: Path) -> dict[str, object]:
    """A model's baseline covers its test split, so half of that is taken away to be new to it."""
    rng, files = np.random.default_rng(0), sorted(folder.glob("test/*/*"))
    files = [files[n] for n in rng.permutation(len(files))[::2]]
    contents = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    model = onchip.load(
        onchip.train(folder, out=scratch / "run", device="cpu")["path"], device="cpu"
    )
    images = list(inputs(contents, model.preprocess))
    darker = [image._replace(pixels=np.uint8(DARKER * image.pixels)) for image in images[:BATCH]]

    def differences(answered: list) -> list[str]:
        monitor = drift.Monitor(model.baseline)
        for image, prediction in answered:
            monitor.add(image.pixels, prediction)
        return monitor.report()["differences"]

    fresh = list(model.stream(images, 1))
    alarms = [
        differences([fresh[n] for n in rng.permutation(len(fresh))[:BATCH]]) for _ in range(DRAWS)
    ]
    return {
        "false_alarms": float(np.mean([bool(words) for words in alarms])),
        "alarms": collections.Counter(
            word.partition(" (")[0] for words in alarms for word in words
        ),
        "darker": "darker" in differences(list(model.stream(darker, 1))),
    }
