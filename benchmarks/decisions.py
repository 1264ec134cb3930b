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
    parser.add_argument("--images", type=int, default=200, help="test images to draw batches from")


def run(options: argparse.Namespace, report: Report) -> None:
    for data in options.data:
        with tempfile.TemporaryDirectory() as scratch:
            folder, cells = (
                datasets.as_folders(data, Path(scratch, "images")),
                {"data": Path(data).stem},
            )
            ((commonest, _),) = collections.Counter(
                p.parent.name for p in folder.glob("train/*/*")
            ).most_common(1)
            first, second = (
                onchip.train(folder, out=Path(scratch, name), device="cpu", **{name: limit})[
                    "decision"
                ]
                for name, limit in (
                    ("max_error", options.max_error),
                    ("max_missed", {commonest: options.max_missed}),
                )
            )
            error = "-" if first["error"] is None else f"{first['error']:.1%}"
            cells |= {"automated": f"{first['automated']:.0%}", "wrong": error}
            cells |= {"automated, by missed": f"{second['automated']:.0%}"}
            cells |= {"missed": f"{second['missed'][commonest]:.1%}"}
            found = _drift(
                Path(scratch, "max_error"), sorted(folder.glob("test/*/*")), options.images
            )
            cells |= {
                "false alarms": f"{found['false_alarms']:.0%}",
                "darker": "told" if found["darker"] else "missed",
            }
            report.add("Decisions", cells, {"max_error": first, "max_missed": second, **found})


def _drift(run: Path, files: list[Path], count: int) -> dict[str, object]:
    model, rng = onchip.load(run, device="cpu"), np.random.default_rng(0)
    images = list(inputs([files[n] for n in rng.permutation(len(files))[:count]], model.preprocess))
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
