"""How few labels `onchip label` needs, for a simulated person who answers truly, and its speed."""

import argparse
import dataclasses
import statistics
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import Report
from onchip.core.files import cache_dir
from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays
from onchip.data.sources import open_data
from onchip.hardware.select import select
from onchip.labelling.choices import Change, Choices

DEVICES = ("cpu",)
BUDGETS = (20, 40, 80, 160)
ORDERS = ("onchip", "random")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="*", help="labelled images")
    parser.add_argument(
        "--images", type=int, default=400, help="of each set, from its last split on"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000], help="to time")


def run(options: argparse.Namespace, report: Report) -> None:
    report.note("The share of the images that end up right, whether asked about or suggested.")
    found = {Path(data).stem: _simulate(data, options) for data in options.data}
    if found:
        found["mean"] = np.mean(list(found.values()), axis=0)
    for name, shares in found.items():
        for order, row in zip(ORDERS, shares, strict=True):
            cells = {f"{budget} labels": f"{x:.1%}" for budget, x in zip(BUDGETS, row, strict=True)}
            report.add("Labelling", {"data": name, "order": order} | cells, row.tolist())
    for count in options.sizes:
        times = _time(count)
        cells = {name: f"{1000 * seconds:.0f} ms" for name, seconds in times.items()}
        report.add("From a choice to the next photo", {"images": f"{count:,}"} | cells, times)


def _session(points: np.ndarray, folder: str, name: str = "train") -> Any:
    """One on images with these `points`. Their `name` decides the random order."""
    from onchip.labelling.session import Session

    count = len(points)
    blank = Arrays(name, np.zeros((count, 1, 1, 1), np.uint8), np.full(count, -1, np.int32))
    dataset = Dataset(source="images", format="arrays", classes=(), splits={name: blank})
    photos = types.SimpleNamespace(
        points=points, ready=np.ones(count, bool), unreadable=np.zeros(count, bool)
    )
    return Session(Choices(dataset, Path(folder, "labels.csv")), photos, None)


def _simulate(data: str, options: argparse.Namespace) -> np.ndarray:
    """(orders, budgets)."""
    target, dataset = select("cpu"), open_data(data)
    from onchip.features.active import Projection
    from onchip.features.backbone import load_backbone
    from onchip.labelling.images import load_images

    splits, left = {}, options.images
    for name, examples in reversed(dataset.splits.items()):
        if len(rows := np.sort(np.random.default_rng(0).permutation(len(examples))[:left])):
            splits[name], left = examples.take(rows), left - len(rows)
    dataset = dataclasses.replace(dataset, splits=splits)
    model = load_backbone(dataset, "cpu")[1].model
    images = load_images(dataset, model, target, cache=cache_dir(), strict=False, fastest=True)[0]
    points, truth = (
        Projection(images.features, images.parts)(images.features),
        list(map(str, images.labels)),
    )
    shares = np.zeros((options.seeds, len(ORDERS), len(BUDGETS)))
    for seed, order in np.ndindex(shares.shape[:2]):
        with tempfile.TemporaryDirectory() as folder:
            session = _session(points, folder, f"seed {seed}")
            for asked in range(1, BUDGETS[-1] + 1):
                row = (
                    session.next(1)[0]["row"]
                    if order == 0
                    else int(session.choices.order[asked - 1])
                )
                session.choices.apply([Change(row, "relabel", truth[row])], write=False)
                if asked in BUDGETS:
                    ends = [
                        p["label"] or p["suggested"] for p in session.describe(range(len(truth)))
                    ]
                    shares[seed, order, BUDGETS.index(asked)] = np.mean(np.equal(ends, truth))
            session.choices.close()
    return shares.mean(0)


def _time(count: int) -> dict[str, float]:
    """Median seconds to save a choice, refit and choose, on generated features of 10 classes."""
    from onchip.features.active import EARLY, LAST

    rng, truth, times = np.random.default_rng(0), np.arange(count) % 10, {}
    points = (
        np.float32(
            rng.normal(size=(10, LAST + EARLY))[truth] + 3 * rng.normal(size=(count, LAST + EARLY))
        )
        / 38
    )
    with tempfile.TemporaryDirectory() as folder:
        session = _session(points, folder)
        for labelled in (200, count // 2):
            session.choices.apply(
                [Change(row, "relabel", str(truth[row])) for row in range(labelled)]
            )
            row, seconds = labelled, []
            for _ in range(15):
                began = time.perf_counter()
                session.choices.apply([Change(row, "relabel", str(truth[row]))])
                row = session.next(1)[0]["row"]
                seconds.append(time.perf_counter() - began)
            times["200 labels" if labelled == 200 else "half labelled"] = statistics.median(seconds)
        session.choices.close()
    return times
