"""`onchip.bench`."""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import psutil

from onchip import config
from onchip.benchmarking import results, trials
from onchip.benchmarking.prices import Rental
from onchip.benchmarking.results import Row
from onchip.benchmarking.trials import SUITE, TimeToAccuracy, Trial, TrialRequest
from onchip.core.files import write_whole
from onchip.core.validation import convert
from onchip.hardware.diagnose import diagnose
from onchip.hardware.probe import probe
from onchip.hardware.select import check_device
from onchip.hardware.target import Precision
from onchip.recipes.recipe import MAX_BATCH
from onchip.results import BenchResult
from onchip.runs import formats
from onchip.runtime import notes
from onchip.runtime.errors import HardwareError, InputError, OnchipError, require
from onchip.runtime.preprocess import MAX_SIDE

PathLike = str | os.PathLike[str]

MAX_BUDGET_S = 14 * 86_400
RESERVE_SHARE, RESERVE_S = 0.02, (1.0, 5.0)
"""Of the budget, for starting this process and for ending the last child."""
TIMED_SHARE, TIMED_S = 0.15, (0.5, 5.0)
"""The share of the budget in which steps are timed, and the least and most for one trial."""
BUSY_PERCENT = 60
STOPPED = "The benchmark was stopped before this was done."


def bench(
    data: Any = None,
    *,
    recipe: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    budget: float = 120.0,
    batch_size: int | Sequence[int] | None = None,
    devices: int | Sequence[int] | None = None,
    image_size: int | None = None,
    precision: str = "auto",
    target_accuracy: float | None = None,
    seeds: int = 3,
    epochs: float | None = None,
    price: float | None = None,
    instance: str | None = None,
    spot: bool = False,
) -> BenchResult:
    """Time training on each device. Each trial runs in a process of its own.

    Args:
        data: What to train on up to `target_accuracy`, as for `train`. Without it, steps are timed
            on random images.
        recipe: A recipe's name or file, or a list of them. By default the standard suite.
        out: A new file for the result. By default `bench-NUMBER.json`.
        device: `cpu`, `gpu`, `tpu`, or `auto` for each accelerator and the CPU.
        budget: The seconds that the whole benchmark may take.
        batch_size: A batch size, or a list to sweep over.
        devices: A number of devices, or a list to sweep over.
        image_size: The side of the model's input, in pixels.
        precision: `auto`, `bfloat16`, `float16` or `float32`.
        target_accuracy: Time training on `data` up to this accuracy, a fraction.
        seeds: How many runs are timed up to `target_accuracy`.
        epochs: Passes over `data` after which the target counts as missed.
        price: What this machine costs, in US dollars an hour.
        instance: This machine's type in the price table, in place of `price`.
        spot: Use the spot price of `instance`.

    Returns:
        What the result file holds, and its `path`.

    Raises:
        InputError: The data, a file or an argument cannot be used.
        HardwareError: A device cannot be used, or did not do the work.
        OnchipError: Nothing was measured.
    """
    started = time.time()
    check_device(device)
    convert(Literal["auto", Precision], precision, "--precision")
    require(1 < budget <= MAX_BUDGET_S, "--budget", budget, "over 1 second, up to 14 days")
    (seeds,) = _counts("--seeds", seeds, 100)
    sizes = _counts("--batch-size", batch_size, MAX_BATCH)
    counts = _counts("--devices", devices, 256)
    sides = _counts("--image-size", image_size, MAX_SIDE)
    target = _target(data, target_accuracy, epochs)
    recipes = [config.TrainConfig(recipe=name, epochs=epochs).recipe for name in _listed(recipe)]
    rental, path, facts = Rental(price, instance, spot), _new_file(out), probe()
    platforms = trials.platforms(facts, device)
    with notes.collect() as collected:
        rate = rental.here()
        _warn_if_busy()
        for finding in diagnose(facts, device) if platforms == ["cpu"] else ():
            notes.note(f"{finding.cause} {finding.fix}".strip())
    side = sides[0] if sides else None
    common = Trial(
        recipe=None, platform="cpu", image_size=side, precision=precision, to_accuracy=target
    )
    usual: list[str | None] = [None] if target else [*SUITE]
    planned = trials.plan(common, recipes or usual, platforms, sizes, counts)
    document = results.header(facts) | {
        "budget_s": float(budget),
        "elapsed_s": 0.0,
        "price": rate and dataclasses.asdict(rate),
        "notes": collected,
        "results": [results.not_measured(trial, STOPPED) for trial in planned],
    }
    return cast(
        BenchResult, _Benchmark(document, path, started, seeds if target else 1).run(planned)
    )


@dataclasses.dataclass
class _Benchmark:
    """Runs the trials, and keeps the result file up to date."""

    document: dict[str, Any]
    path: Path
    started: float
    seeds: int

    def run(self, planned: list[Trial]) -> dict[str, Any]:
        rows = self.document["results"]
        try:  # A file that cannot be written is reported before any trial runs.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._save()
        except OSError as error:
            cause = f"{self.path} cannot be written: {error.strerror}."
            raise InputError(cause, "Give --out a file in a folder that can.") from None
        try:
            for index, trial in enumerate(planned):
                rows[index] = self._measure(trial, f"[{index + 1}/{len(planned)}]")
                self._save()
        except KeyboardInterrupt:
            raise OnchipError("Stopped by Ctrl-C.", result=self._close()) from None
        except OnchipError as error:
            error.result = self._close()
            raise
        return _checked(self._save())

    def _measure(self, trial: Trial, position: str) -> Row:
        budget, rows = self.document["budget_s"], self.document["results"]
        deadline = self.started + budget - _clamp(RESERVE_SHARE * budget, RESERVE_S)
        seconds = _clamp(TIMED_SHARE * budget / len(rows), TIMED_S)
        found: list[Row] = []
        try:
            for seed in range(self.seeds):
                if (now := time.time()) >= deadline:
                    raise OnchipError("The budget ran out before it could start.")
                notes.say(f"{position} {_title(trial, seed)}; {deadline - now:.0f} s left")
                times = {"seconds": seconds, "started": now, "deadline": deadline}
                found.append(trials.run(TrialRequest(trial=trial, seed=seed, **times)))
        except OnchipError as error:
            # A device that has worked can fail at one point of a sweep without ending the sweep.
            worked = any(row["measured"] and row["platform"] == trial.platform for row in rows)
            if isinstance(error, InputError | HardwareError) and not worked:
                raise
            reason = f"{error.cause} {error.fix}".strip()
            if not trial.to_accuracy:
                return results.not_measured(trial, reason)
            reason = f"Seed {len(found) + 1} of {self.seeds}: {reason}"
            return results.not_measured(trial, reason) | {"seeds": results.seed_outcomes(found)}
        usd = (self.document["price"] or {}).get("usd_per_hour")
        if trial.to_accuracy:
            row = results.accuracy_row(trial, found, usd)
        else:
            row = results.step_row(trial, found[0], usd)
        for line in row.pop("notes"):
            if line not in self.document["notes"]:
                self.document["notes"].append(line)
                notes.say(line)
        return row

    def _save(self) -> dict[str, Any]:
        self.document["elapsed_s"] = time.time() - self.started
        write_whole(self.path, stored := formats.dump_json(self.document))
        return formats.load_json(stored, str(self.path)) | {"path": str(self.path)}

    def _close(self) -> dict[str, Any] | None:
        """After a failure: keep what was measured, or else remove the empty result file."""
        if any(row["measured"] for row in self.document["results"]):
            return self._save()
        self.path.unlink(missing_ok=True)
        return None


def _clamp(seconds: float, ends: tuple[float, float]) -> float:
    return min(max(seconds, ends[0]), ends[1])


def _warn_if_busy() -> None:
    if (percent := psutil.cpu_percent(0.2)) > BUSY_PERCENT:
        notes.warn(f"Other work was using {percent:.0f}% of the CPU, so speeds may be too low.")


def _checked(result: dict[str, Any]) -> dict[str, Any]:
    receipts = [row["receipt"] for row in result["results"] if row["measured"]]
    if not receipts:
        late = any("budget ran out" in row["reason"] for row in result["results"])
        raise OnchipError("Nothing was measured.", "Raise --budget." * late, result=result)
    for receipt in receipts:
        if receipt["verdict"] == "contradicted":
            raise HardwareError(
                f"A receipt is contradicted. {receipt['reason']}",
                "Run `onchip doctor` before you rely on these figures.",
                result=result,
            )
    return result


def _title(trial: Trial, seed: int) -> str:
    details = (
        f"{trial.recipe or 'Training'} on the {trial.platform.upper()}",
        trial.devices and f"{trial.devices} device{'s' * (trial.devices > 1)}",
        trial.batch_size and f"batch {trial.batch_size}",
        trial.to_accuracy and f"seed {seed + 1}",
    )
    return ", ".join(str(detail) for detail in details if detail)


def _target(data: Any, accuracy: float | None, epochs: float | None) -> TimeToAccuracy | None:
    if data is None and accuracy is None and epochs is None:
        return None
    if data is None or accuracy is None:
        raise InputError(
            "Time to an accuracy needs both DATA and --target-accuracy.",
            "Give both, or leave out DATA and --epochs to time steps on synthetic images. "
            "A recipe is given as --recipe.",
        )
    return TimeToAccuracy(data=data, accuracy=results.checked_accuracy(accuracy), epochs=epochs)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(dict.fromkeys(given))
    return [] if given is None else [given]


def _counts(flag: str, given: Any, most: int) -> list[int]:
    for value in (values := _listed(given)):
        whole = hasattr(value, "__index__") and not isinstance(value, bool)
        require(whole and 1 <= value <= most, flag, value, f"a whole number from 1 to {most:,}")
    return sorted(map(int, values))


def _new_file(out: PathLike | None) -> Path:
    if out is None:
        return next(p for n in itertools.count(1) if not (p := Path(f"bench-{n}.json")).exists())
    path = Path(out).expanduser()
    if path.exists() and (not path.is_file() or path.stat().st_size):
        raise InputError(f"{path} already exists.", "Give --out the name of a new JSON file.")
    return path
