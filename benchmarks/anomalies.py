"""Learning from good images beside PatchCore, and whether heat maps peak on the defect."""

import argparse
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt

import onchip
from benchmarks.photos import download
from benchmarks.processes import call, python
from benchmarks.report import Report
from onchip.runs.folder import RunFolder

DEVICES = ("cpu",)
PARTS = ("onchip", "patchcore", "supervised")
NEAR = 1 / 32
"""A peak within this share of the picture's longer side counts as on the defect."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="+", type=Path, help="in MVTec's layout")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backbone", default="wide_resnet50_2.racm_in1k", help="PatchCore's")


def run(options: argparse.Namespace, report: Report) -> None:
    report.note("Weights are downloaded, and every other cache is empty. One run each.")
    parts = {
        "onchip": (_onchip, []),
        "patchcore": (_patchcore, ["timm"]),
        "supervised": (_supervised, []),
    }
    for data in options.data:
        for name in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                measure, needs = parts[name]
                report.attempt(
                    name, needs, functools.partial(measure, data, Path(scratch), options, report)
                )


def _add(
    report: Report, data: Path, method: str, scores: dict, seconds: float, peak: int | None
) -> None:
    cells = {"data": data.name, "method": method, "AUROC": f"{100 * scores['auroc']:.1f}"}
    cells |= {
        "pixel AUROC": f"{100 * scores['pixel_auroc']:.1f}" if "pixel_auroc" in scores else ""
    }
    cells |= {"time": f"{seconds:.0f} s", "memory": f"{peak / 1e9:.1f} GB" if peak else ""}
    report.add("Anomalies", cells, scores | {"seconds": seconds, "peak_bytes": peak})


def _onchip(data: Path, scratch: Path, options: argparse.Namespace, report: Report) -> None:
    run = RunFolder(scratch / "run")
    flags = "--device", "cpu", "--out", run.path
    process = python("-m", "onchip", "train", data, *flags, ONCHIP_CACHE=str(scratch / "cache"))
    _add(report, data, "onchip", dict(run.record()["result"]), process.seconds, process.peak_bytes)
    _peaks(report, data, "anomalies", run.path)


def _patchcore(data: Path, scratch: Path, options: argparse.Namespace, report: Report) -> None:
    download(f"timm/{options.backbone}")
    process = call("patchcore.fit", {"folder": data, "name": options.backbone}, HF_HUB_OFFLINE="1")
    _add(report, data, "PatchCore", process.result, process.seconds, process.peak_bytes)


def _supervised(data: Path, scratch: Path, options: argparse.Namespace, report: Report) -> None:
    """Trains on every other defect, and 50 good images."""
    good = sorted(data.glob("train/*/*"))[:50]
    for name, paths in (("defect", _defects(data)[::2]), ("good", good)):
        (folder := scratch / "images" / name).mkdir(parents=True)
        for number, path in enumerate(paths):
            shutil.copy(path, folder / f"{number}{path.suffix}")
    onchip.train(scratch / "images", out=scratch / "run", device="cpu")
    _peaks(report, data, "two classes", scratch / "run")


def _defects(data: Path) -> list[Path]:
    return [path for path in sorted(data.glob("test/*/*")) if path.parent.name != "good"]


def _peaks(report: Report, data: Path, kind: str, run: Path) -> None:
    """A map explains the answer, so it is judged on the defects that the model finds."""
    model, rows = onchip.load(run, device="cpu"), []
    for path in _defects(data)[1::2]:
        file = data / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        if file.exists() and model.predict(path)[0]["label"] != "good":
            (heat,) = model.explain(path)
            mask = np.asarray(Image.open(file).convert("L").resize(heat.shape[::-1])) > 127
            near = distance_transform_edt(~mask) <= NEAR * max(mask.shape)
            rows.append((near.ravel()[heat.argmax()], near.mean()))
    if rows:
        hits, chance = np.mean(rows, axis=0).tolist()
        cells = {"data": data.name, "model": kind, "defects found": str(len(rows))}
        cells |= {"peak on the defect": f"{hits:.0%}", "by chance": f"{chance:.0%}"}
        report.add("Heat maps", cells, {"hits": hits, "chance": chance})
