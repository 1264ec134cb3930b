"""A trained model in use: one frame and HTTP beside ONNX Runtime, long use, and memory."""

import argparse
import contextlib
import functools
import http.client
import io
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil
from PIL import Image

import onchip
from benchmarks.processes import Failed, end, environment, python
from benchmarks.report import Report

DEVICES = ("cpu",)
CLIENTS = (1, 16)
WARM_UP = 200
PEER = ("onnx", "onnxruntime")
BARE = "ONNX Runtime"
SERVER = ("fastapi", "uvicorn", "python_multipart")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--onnx", type=Path, help="RUN's export (default: a new one)")
    parser.add_argument("--photo", type=Path, help="shown at 640x480 (default: a drawn one)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    parser.add_argument("--calls", type=int, default=10_000, help="for endurance")
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])


def run(options: argparse.Namespace, report: Report) -> None:
    report.note(
        f"Speeds are medians of {options.rounds} alternating rounds of {options.seconds:g} s, "
        "with each framework in its own process. HTTP clients share the cores with the server."
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            measure, needs = PARTS[name]
            report.attempt(name, needs, functools.partial(measure, options, report, Path(scratch)))


def _photo(options: argparse.Namespace) -> Image.Image:
    if options.photo:
        return Image.open(options.photo).convert("RGB").resize((640, 480))
    coarse = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    return Image.fromarray(coarse).resize((640, 480))


def _jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def _export(options: argparse.Namespace, scratch: Path) -> str:
    path = options.onnx or scratch / "model.onnx"
    if not path.exists():
        python("-m", "onchip", "export", options.run, "--to", "onnx", "--out", path)
    return str(path)


def _alternate(rounds: int, measures: dict[str, Callable[[], float]]) -> dict[str, float]:
    found: dict[str, list[float]] = {name: [] for name in measures}
    for _, name in itertools.product(range(rounds), measures):
        time.sleep(0.1)  # The previous framework's threads may still be spinning.
        found[name].append(measures[name]())
    return {name: statistics.median(values) for name, values in found.items()}


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def _model(path: str, peer: bool) -> Any:
    if peer:
        from benchmarks.frameworks.onnx_serving import Model

        return Model(path)
    return onchip.load(path, device="cpu")


def _frame_ms(path: str, peer: bool, resized: bool, frame: np.ndarray, seconds: float) -> float:
    model = _model(path, peer)
    if resized:
        how = model.how if peer else vars(model.preprocess)
        image = Image.fromarray(frame).convert("L" if how["channels"] == 1 else "RGB")
        frame = np.asarray(image.resize((how["width"], how["height"])))
    call = (model.run if resized else model.predict_array) if peer else model.predict
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call(frame)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _frame(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    frame, exported = np.asarray(_photo(options)), _export(options, scratch)
    models = {"onchip": options.run, "onchip, ONNX file": exported, BARE: exported}
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(_process()) for name in models}

        def measure(name: str, resized: bool) -> float:
            arguments = models[name], name == BARE, resized, frame, options.seconds
            return pools[name].submit(_frame_ms, *arguments).result()

        for resized, what in ((False, "640x480 array"), (True, "array of the model's size")):
            measures = {name: functools.partial(measure, name, resized) for name in models}
            ms = _alternate(options.rounds, measures)
            cells = {name: f"{value:.2f} ms, {ms[BARE] / value:.2f}x" for name, value in ms.items()}
            report.add("One frame", {"input": what} | cells, ms)


def _bundle(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """In a new environment that has only the bundle's requirements."""
    bundle, place, photo = scratch / "bundle", scratch / "environment", scratch / "photo.jpg"
    python("-m", "onchip", "export", options.run, "--to", "bundle", "--out", bundle)
    python("-m", "venv", "--without-pip", place)
    own = str(place / ("Scripts" if sys.platform == "win32" else "bin") / "python")
    python("-m", "pip", "--python", own, "install", "-r", bundle / "requirements.txt")
    size = sum(f.stat().st_size for f in place.rglob("*") if f.is_file() and not f.is_symlink())
    photo.write_bytes(_jpeg(_photo(options)))
    bare = (
        "import sys, PIL.Image; from benchmarks.frameworks.onnx_serving import Model; "
        "print(Model(sys.argv[1]).predict(PIL.Image.open(sys.argv[2])))"
    )
    starts = {
        "bundle": lambda: python(
            "-m", "onchip_runtime", "predict", photo, executable=own, PYTHONPATH=str(bundle)
        ),
        BARE: lambda: python("-c", bare, bundle / "model.onnx", photo, executable=own),
    }
    for start in starts.values():  # So that no timed start is the first to read the files.
        start()
    timed = {name: lambda start=start: start().seconds for name, start in starts.items()}
    for name, seconds in _alternate(options.rounds, timed).items():
        cells = {"what": name, "first answer": f"{seconds:.2f} s"}
        cells |= {"packages": f"{size / 1e6:.0f} MB"}
        report.add("Bundle", cells, {"seconds": seconds, "bytes": size})


@contextlib.contextmanager
def _server(*arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            if not (url := process.stdout.readline().strip()):
                raise Failed(f"{arguments[0]} did not start")
            yield urlsplit(url).netloc, psutil.Process(process.pid)
        finally:
            end(process)


def _onchip_server(options: argparse.Namespace) -> Any:
    return _server("onchip", "serve", options.run, "--port", 0, "--device", "cpu")


def _post(address: str, body: bytes, clients: int, more: Callable[[], bool]) -> tuple[int, int]:
    """Post from several clients for as long as `more` says. Returns successes and failures."""

    def client(_: int) -> list[bool]:
        answered = []
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as link:
            while more():
                try:
                    link.request("POST", "/predict", body)
                    answered.append("predictions" in json.load(link.getresponse()))
                except (OSError, ValueError, http.client.HTTPException):
                    answered.append(False)
                    link.close()
        return answered

    with ThreadPoolExecutor(clients) as pool:
        answered = list(itertools.chain(*pool.map(client, range(clients))))
    return sum(answered), answered.count(False)


def _rate(address: str, body: bytes, clients: int, seconds: float) -> float:
    start = time.perf_counter()
    good, bad = _post(address, body, clients, lambda: time.perf_counter() < start + seconds)
    if bad:
        raise Failed(f"{bad} requests failed")
    return good / (time.perf_counter() - start)


def _http(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    body, exported = _jpeg(_photo(options)), _export(options, scratch)
    peer = "benchmarks.frameworks.onnx_serving", exported
    with contextlib.ExitStack() as servers:
        addresses = {
            "onchip": servers.enter_context(_onchip_server(options))[0],
            "FastAPI, all threads": servers.enter_context(_server(*peer, 0))[0],
            "FastAPI, a thread a request": servers.enter_context(_server(*peer, 1))[0],
        }
        for address in addresses.values():
            _rate(address, body, 2, 0.3)
        for clients in CLIENTS:
            measures = {
                name: functools.partial(_rate, address, body, clients, options.seconds)
                for name, address in addresses.items()
            }
            rates = _alternate(options.rounds, measures)
            ours, *others = rates.values()
            cells = {"clients": str(clients)} | {name: f"{r:.1f}" for name, r in rates.items()}
            report.add("Requests a second", cells | {"speed": f"{ours / max(others):.2f}x"}, rates)


def _calls(path: str, photo: Image.Image, count: int) -> list[int]:
    """Resident bytes after a warm-up, and after `count` calls on frames of changing sizes."""
    model, frame, resident = _model(path, False), np.asarray(photo), []
    for calls in (WARM_UP, count):
        for number in range(calls):
            model.predict(frame[: 20 + number % 101, : 20 + number % 103])
        resident.append(psutil.Process().memory_info().rss)
    return resident


def _endurance(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    def add(what: str, failed: int, resident: list[int]) -> None:
        before, after = (f"{size / 1e6:.1f} MB" for size in resident)
        cells = {"what": what, "failed": str(failed), "memory before": before, "after": after}
        report.add("Long use", cells, {"failed": failed, "resident_bytes": resident})
        if failed:
            report.fail(f"{failed} of {what} failed.")

    with _process() as pool:
        resident = pool.submit(_calls, options.run, _photo(options), options.calls).result()
    add(f"{options.calls:,} calls", 0, resident)
    body, failed, resident = _jpeg(_photo(options)), 0, []
    with _onchip_server(options) as (address, process):
        for calls in (WARM_UP, options.calls):
            more = functools.partial(next, itertools.repeat(True, calls), False)
            failed += _post(address, body, max(CLIENTS), more)[1]
            resident.append(process.memory_info().rss)
    add(f"{options.calls:,} requests from {max(CLIENTS)} clients", failed, resident)


def _memory(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    body, folder, written = _jpeg(_photo(options).resize((32, 24))), scratch / "images", 0
    folder.mkdir()
    command = "-m", "onchip", "predict", options.run, folder, "--device", "cpu"
    for count in sorted(options.files):
        for number in range(written, count):
            (folder / f"photo-{number:07}.jpg").write_bytes(body)
        if not written:
            python(*command, "--limit", min(count, 1000))  # Fills the compile cache.
        written, done = count, python(*command, "--csv", scratch / "predictions.csv")
        peak = f"{done.peak_bytes / 1e6:.0f} MB" if done.peak_bytes else "unknown"
        cells = {"files": f"{count:,}", "peak memory": peak}
        report.add("predict --csv", cells, {"peak_bytes": done.peak_bytes, "seconds": done.seconds})


PARTS = {
    "frame": (_frame, PEER),
    "bundle": (_bundle, (*PEER, "pip")),
    "http": (_http, PEER + SERVER),
    "endurance": (_endurance, SERVER),
    "memory": (_memory, ()),
}
