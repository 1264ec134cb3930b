"""Accuracy and time on several small data sets, beside the peers'."""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.photos import FASTAI_MODEL, download
from benchmarks.processes import ROOT, Failed, call, python, train
from benchmarks.report import Report, say
from onchip.models.loading import load_model
from onchip.pipeline.candidates import NETWORKS
from onchip.recipes import load

DEVICES = ("cpu",)
TABLE = "Domains"
TIMM_MODEL, AUTOGLUON_MODEL = "convnext_tiny.in12k_ft_in1k", "mobilenetv3_large_100.ra_in1k"

Result = tuple[float, float]
"""The accuracy on the test images, and the seconds from the start of the process to its exit."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="+", help="labelled images")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--fastai-epochs", type=int, default=8, help="the argument of fine_tune")
    parser.add_argument("--timm-epochs", type=int, default=8)
    parser.add_argument("--autogluon", metavar="PYTHON", help="a Python with autogluon.multimodal")
    parser.add_argument("--autogluon-seconds", type=int, default=180, help="its time_limit")
    parser.add_argument("--minutes", type=float, default=10, help="for the method onchip-minutes")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw accuracy against time")


def run(options: argparse.Namespace, report: Report) -> None:
    if len({Path(data).stem for data in options.data}) < len(options.data):
        raise SystemExit("Two data sets have the same name. Rename one.")
    report.note("Weights are downloaded, and every other cache is empty. One run each.")
    download(load.load("finetune").model.pretrained)
    found: dict[str, dict[str, Result]] = {name: {} for name in options.methods}

    def measure(name: str, data: str, folder: Path) -> None:
        accuracy, seconds = found[name][Path(data).stem] = METHODS[name][0](folder, options)
        say(f"{Path(data).stem}, {name}: {accuracy:.1%} in {seconds:.1f} s")

    for data in options.data:  # The methods alternate, in case the machine's speed changes.
        with tempfile.TemporaryDirectory() as scratch:
            folder = datasets.as_folders(data, Path(scratch, "images"))
            for name in options.methods:
                report.attempt(
                    name, METHODS[name][1], functools.partial(measure, name, data, folder)
                )
    means: dict[str, Result] = {}
    for name, results in found.items():
        cells = {"method": name} | {data: f"{own:.1%}" for data, (own, _) in results.items()}
        if len(results) == len(options.data):  # A mean over fewer sets could not be compared.
            accuracy, seconds = np.mean(list(results.values()), axis=0).tolist()
            means[name] = accuracy, seconds
            cells |= {"mean": f"{accuracy:.1%}", "mean time": f"{seconds:.1f} s"}
        if results:
            report.add(TABLE, cells, results)
    if options.plot and means:
        plot(means, options.plot)


def plot(means: dict[str, Result], path: Path) -> None:
    """Draw each method's mean accuracy against its mean time, into the image file `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, (accuracy, seconds) in means.items():
        # Labels go on opposite sides, so that they can be read when a peer is level with onchip.
        colour, up = ("tab:blue", 7) if name.startswith("onchip") else ("grey", -15)
        axes.scatter(seconds, 100 * accuracy, color=colour)
        point = seconds, 100 * accuracy
        axes.annotate(name, point, (0, up), textcoords="offset points", ha="center", color=colour)
    axes.set(xscale="log", xlabel="Seconds, from start to exit", ylabel="Mean accuracy, %")
    axes.set_xticks([10, 30, 100, 300, 1000], ["10", "30", "100", "300", "1,000"])
    axes.tick_params(which="minor", labelbottom=False)
    times = [seconds for _, seconds in means.values()]
    axes.set_xlim(min(times) / 1.5, max(times) * 1.5)
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _onchip(folder: Path, options: argparse.Namespace, *flags: object) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        ours = train(folder, "--device", "cpu", *flags, ONCHIP_CACHE=cache)
    return ours.record["result"]["accuracy"], ours.process.seconds


def _onchip_minutes(folder: Path, options: argparse.Namespace) -> Result:
    for name in NETWORKS:
        load_model(name)
    return _onchip(folder, options, "--minutes", options.minutes)


def _linear_probe(folder: Path, options: argparse.Namespace) -> Result:
    recipe = load.load("finetune")
    arguments = {
        "folder": folder,
        "name": download(recipe.model.pretrained),
        "side": recipe.input.size,
    }
    theirs = call("linear_probe.fit", arguments, HF_HUB_OFFLINE="1")
    return theirs.result["accuracy"], theirs.seconds


def _fastai(folder: Path, options: argparse.Namespace) -> Result:
    download(f"timm/{FASTAI_MODEL}")
    arguments = {"folder": folder, "model": FASTAI_MODEL, "epochs": options.fastai_epochs}
    theirs = call("with_fastai.fine_tune", arguments, HF_HUB_OFFLINE="1")
    return theirs.result, theirs.seconds


def _timm(folder: Path, options: argparse.Namespace) -> Result:
    download(f"timm/{TIMM_MODEL}")
    arguments = {"folder": folder, "name": TIMM_MODEL, "epochs": options.timm_epochs}
    theirs = call("with_timm.fine_tune", arguments, HF_HUB_OFFLINE="1")
    return theirs.result, theirs.seconds


def _autogluon(folder: Path, options: argparse.Namespace) -> Result:
    if not options.autogluon:
        raise Failed("it needs --autogluon PYTHON")
    download(f"timm/{AUTOGLUON_MODEL}")
    script = ROOT / "benchmarks" / "frameworks" / "with_autogluon.py"
    arguments = script, folder, options.autogluon_seconds
    theirs = python(*arguments, executable=options.autogluon, HF_HUB_OFFLINE="1")
    return theirs.result, theirs.seconds


METHODS = {
    "onchip": (_onchip, []),
    "onchip-minutes": (_onchip_minutes, []),
    "linear-probe": (_linear_probe, ["torchvision", "transformers"]),
    "fastai": (_fastai, ["fastai", "timm"]),
    "timm": (_timm, ["timm"]),
    "autogluon": (_autogluon, []),
}
