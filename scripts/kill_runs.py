"""Kill training at random moments, resume it each time, and check that nothing is lost.

    python scripts/kill_runs.py --kills 100

Every run must end with the same model file and scores as one that was left alone. Exits 1 if not.
"""

import argparse
import collections
import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import onchip
from onchip.core.errors import InputError
from onchip.runs import folder, formats
from onchip.runs.folder import RunFolder

# Everything that has state or draws random numbers, and enough weights to be caught mid-write.
RECIPE = """
[model]
architecture = "stack"
options.layers = [
    { type = "conv", filters = 4, size = 3, padding = "same", pool = 2 },
    { type = "batch_norm", activation = "relu" },
    { type = "dense", units = 2048, activation = "relu" },
    { type = "dropout", rate = 0.2 },
]

[augment]
flip = true
shift = 1

[validation]
keep_best = true

[[phase]]
steps = 600
batch_size = 16
evaluate_every = 50
average = 0.9
optimizer = { name = "adam" }
schedule = { rate = 0.001, shape = "cosine" }
"""
MOMENTS = {"in start-up": 2, "in training": 4, "aimed at a write": 3, "SIGTERM or Ctrl-C": 1}
PATIENCE_S = 180


class Lost(Exception):
    pass


@dataclasses.dataclass
class Trial:
    place: Path
    startup_s: float = 0.0
    training_s: float = 0.0
    waits: list[float] = dataclasses.field(default_factory=list)
    """From each signal that can be caught to the exit."""

    def start(self, run: RunFolder) -> subprocess.Popen[bytes]:
        given = [self.place / "data.npz", "--recipe", self.place / "recipe.toml", "--out", run.path]
        options = ["--resume", "--device", "cpu", "--checkpoint-every", "0.02"]
        with log_of(run).open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "onchip", "train", *map(str, given), *options],
                stdout=log,
                stderr=log,
                env=os.environ | {"ONCHIP_CACHE": str(self.place / "cache")},
                cwd=self.place,
            )

    def leave_alone(self) -> None:
        run, began = RunFolder(self.place / "alone"), time.monotonic()
        expect(run, self.start(run).wait(PATIENCE_S) == 0, "it failed with no kill")
        timing = run.record()["timing"]
        self.training_s = timing["steps_s"] + timing["evaluation_s"] + timing["checkpoints_s"]
        self.startup_s = time.monotonic() - began - self.training_s - timing["compile_s"] / 2

    def runs(self, worker: int, moments: list[str], seed: int) -> collections.Counter[str]:
        """Deal out `moments` over as many runs as they take, and see each run to its end."""
        counts: collections.Counter[str] = collections.Counter()
        chance = random.Random(f"{seed} {worker}")
        while moments:
            run, saved = RunFolder(self.place / f"{worker}-{counts['runs']}"), 0
            while not (run.holds_run() and run.record()["status"] == "finished"):
                with self.start(run) as process:
                    try:
                        if moments and self.kill(process, run, moments[-1], chance):
                            counts[moments.pop()] += 1
                            counts["left a half-written file"] += any(partials(run))
                        else:
                            expect(run, process.wait(PATIENCE_S) == 0, "a resume failed")
                    finally:
                        process.kill()
                saved = check_progress(run, saved)
            check_same(run, RunFolder(self.place / "alone"))
            counts["runs"] += 1
        return counts

    def kill(
        self, process: subprocess.Popen[bytes], run: RunFolder, moment: str, chance: random.Random
    ) -> bool:
        """False if the process ended first."""
        if moment == "in start-up":
            time.sleep(chance.uniform(0, self.startup_s))
        else:
            wait_for(process, lambda: b"Training " in log_of(run).read_bytes(), 0.02)
            before = newest_step(run)
            wait_for(process, lambda: newest_step(run) != before, 0.01)
            time.sleep(chance.uniform(0, self.training_s / 6))
        if moment == "aimed at a write":
            wait_for(process, lambda: any(partials(run)), 0.0002)
        if process.poll() is not None:
            return False
        if moment != "SIGTERM or Ctrl-C":
            process.kill()
            return process.wait() != 0
        sent = time.monotonic()
        process.send_signal(chance.choice([signal.SIGTERM, signal.SIGINT]))
        status = process.wait(PATIENCE_S)
        if run.record()["status"] == "finished":
            return False
        self.waits.append(time.monotonic() - sent)
        expect(run, status == 75, f"a signal gave exit status {status}")
        expect(run, newest_step(run) == run.record()["steps"], "a signal lost steps")
        return True


def log_of(run: RunFolder) -> Path:
    return run.path.with_suffix(".log")


def partials(run: RunFolder) -> Iterator[Path]:
    for place in (run.path / folder.CHECKPOINTS, run.path):
        yield from place.glob(".*.partial")


def newest_step(run: RunFolder) -> int:
    return max((int(path.stem.removeprefix("step-")) for path in run.checkpoints()), default=0)


def wait_for(process: subprocess.Popen[bytes], happened: Callable[[], bool], pause: float) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while process.poll() is None and not happened():
        if time.monotonic() > deadline:
            raise Lost(f"{process.args} hangs")
        time.sleep(pause)


def expect(run: RunFolder, holds: bool, otherwise: str) -> None:
    if not holds:
        raise Lost(f"Run {run.path.name}: {otherwise}.\n{log_of(run).read_text()}")


def check_progress(run: RunFolder, saved: int) -> int:
    for path in run.path.rglob("*.safetensors"):
        formats.read_tensors(path)
    expect(run, newest_step(run) >= saved, f"the checkpoint of step {saved} is gone")
    return newest_step(run)


def check_same(run: RunFolder, alone: RunFolder) -> None:
    def scores(of: RunFolder) -> list[tuple[object, ...]]:
        # A resume begins a new mean of the training loss, so of those rows only the steps count.
        return [(r["split"], r["step"], r["split"] == "train" or r["loss"]) for r in of.metrics()]

    models = ((one.path / folder.MODEL).read_bytes() for one in (run, alone))
    expect(run, len(set(models)) == 1, "its model differs")
    expect(run, run.record()["result"] == alone.record()["result"], "its result differs")
    expect(run, scores(run) == scores(alone), "its metrics differ")


def write_inputs(place: Path) -> None:
    labels = np.arange(400) % 4
    images = np.random.default_rng(0).integers(0, 220, (400, 8, 8), np.uint8)
    images[np.arange(8) // 2 == labels[:, None]] += 30
    np.savez(place / "data.npz", x_train=images, y_train=labels)
    (place / "recipe.toml").write_text(RECIPE)
    # The runs import this copy, so that an edit meanwhile cannot change their arithmetic.
    shutil.copytree(Path(onchip.__file__).parent, place / "onchip")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2, help="runs under way at once")
    parser.add_argument("--seed", type=int, default=0, help="decides the moments")
    options = parser.parse_args()
    # Windows cannot send a signal that a process may catch.
    kinds = [kind for kind in MOMENTS if os.name != "nt" or "SIGTERM" not in kind]
    drawn = random.Random(options.seed).choices(kinds, [MOMENTS[k] for k in kinds], k=options.kills)
    moments = [*reversed(kinds), *drawn][: options.kills]  # So that a few kills still vary.
    began, workers = time.monotonic(), min(options.workers, max(1, options.kills // 10))
    with tempfile.TemporaryDirectory(prefix="onchip-kills-") as place:
        trial = Trial(Path(place))
        write_inputs(trial.place)
        try:
            trial.leave_alone()
            with ThreadPoolExecutor(workers) as pool:
                shares = pool.map(
                    lambda n: trial.runs(n, moments[n::workers], options.seed), range(workers)
                )
                counts = sum(shares, collections.Counter())
        except (Lost, InputError) as error:
            kept = shutil.copytree(place, f"{place}-lost")
            sys.exit(f"LOST. {error}\nThe runs are kept in {kept}.")
    summary = {
        "kills": sum(counts[kind] for kind in kinds),
        **{kind: counts[kind] for kind in (*kinds, "left a half-written file")},
        "runs, all bit-identical to one left alone": counts["runs"],
        "slowest exit after a signal, s": round(max(trial.waits), 2) if trial.waits else None,
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
