"""How soon a command starts working, and how soon a short one ends."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import datasets
from benchmarks.processes import call, python, train
from benchmarks.report import Report, verdict

DEVICES = ("cpu",)
TABLE = "Start-up"
PRETRAINED = "timm/resnet18.a1_in1k"
Measure = Callable[[], float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--mnist", default="mnist", metavar="DATA")
    parser.add_argument("--photo", type=Path, help="for predict (default: a drawn one)")
    parser.add_argument("--rounds", type=int, default=2)


def run(options: argparse.Namespace, report: Report) -> None:
    report.note(
        f"Each time is the best of {options.rounds} alternating runs, from the start of the "
        "process. Warm means that the compile cache holds the programs."
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            measure, needs = PARTS[name]
            report.attempt(name, needs, functools.partial(measure, options, report, Path(scratch)))


def _best(rounds: int, *measures: Measure) -> list[float]:
    times = [[measure() for measure in measures] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def _add(
    report: Report, what: str, ours: float, peer: str, target: str, **measured: object
) -> None:
    cells = {"what": what, "onchip": f"{ours:.2f} s", "beside": peer, "target": target}
    report.add(TABLE, cells, {"seconds": ours, **measured})


def _help(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    (ours,) = _best(3 * options.rounds, lambda: python("-m", "onchip", "--help").seconds)
    _add(report, "`onchip --help`", ours, "", verdict("0.3 s", ours <= 0.3))


def _mlp(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    data = datasets.as_npz(options.mnist, scratch / "digits.npz")
    flags, cache = ("--recipe", "mnist-mlp", "--device", "cpu"), str(scratch / "mlp")
    cold, warm, peer = train(data, *flags, ONCHIP_CACHE=cache).process, [], []
    for _ in range(options.rounds):
        warm.append(train(data, *flags, ONCHIP_CACHE=cache).process)
        peer.append(call("with_keras.mlp", {"data": data}, KERAS_BACKEND="jax"))
    keras = min(peer, key=lambda process: process.seconds)
    for name, ours in ("cold", cold), ("warm", min(warm, key=lambda process: process.seconds)):
        peaks = [process.peak_bytes for process in (ours, keras)]
        own, other = (f"{peak / 1e6:,.0f} MB" if peak else "unknown memory" for peak in peaks)
        met = ours.seconds <= keras.seconds / 2 and (ours.peak_bytes or 0) < 1e9
        cells = {
            "what": f"mnist-mlp to exit, {name}",
            "onchip": f"{ours.seconds:.2f} s, {own}",
            "beside": f"Keras on JAX: {keras.seconds:.2f} s, {other}",
            "target": verdict("half the time, under 1 GB", met),
        }
        report.add(TABLE, cells, {"seconds": [ours.seconds, keras.seconds], "peak_bytes": peaks})


def _first_step(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    def importing() -> float:
        process = python("-c", "import jax, time; print(time.time())")
        return process.result - process.started

    def stepping(recipe: str) -> float:
        flags = "--recipe", recipe, "--device", "cpu", "--max-steps", 1
        return train("sample", *flags, ONCHIP_CACHE=str(scratch / "first")).rows[0]["seconds"]

    for recipe in ("mnist-mlp", "mnist-lenet"):
        stepping(recipe)
        ours, jax = _best(options.rounds, functools.partial(stepping, recipe), importing)
        what, target = f"first {recipe} step done, warm", verdict("1.5 s more", ours <= jax + 1.5)
        _add(report, what, ours, f"`import jax`: {jax:.2f} s", target, import_jax=jax)


def _predict(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    if not (photo := options.photo):
        from PIL import Image

        photo = scratch / "photo.jpg"
        Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB").save(photo)

    def ours() -> float:
        command = "-m", "onchip", "predict", PRETRAINED, photo, "--device", "cpu"
        return python(*command, ONCHIP_CACHE=str(scratch / "predict")).seconds

    def theirs() -> float:
        arguments = {"name": PRETRAINED, "photo": photo}
        return call("torch_runs.predict", arguments, HF_HUB_OFFLINE="1").seconds

    ours()  # Also downloads the weights, for both.
    own, timm = _best(options.rounds, ours, theirs)
    target = verdict("no later", own <= timm)
    _add(report, "one ResNet-18 `predict`, warm", own, f"timm: {timm:.2f} s", target, timm=timm)


PARTS = {
    "help": (_help, []),
    "mlp": (_mlp, ["keras"]),
    "first-step": (_first_step, []),
    "predict": (_predict, ["timm"]),
}
