"""From what the trials' processes found to the rows of a result file."""

import datetime
import math
import platform
import statistics
from collections.abc import Sequence
from typing import Any

import onchip
from onchip.benchmarking.trials import Trial
from onchip.core.validation import require
from onchip.hardware import host
from onchip.hardware.facts import Facts

KIND = "bench"
Row = dict[str, Any]
TRUST = ("contradicted", "unwitnessed", "confirmed")


def heading(facts: Facts) -> dict[str, Any]:
    return {
        "kind": KIND,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": host.cpu_name(),
            "cores": host.usable_cores(),
            "gpus": [gpu.name for gpu in facts.gpus],
            "tpu_chips": list(facts.tpu_chips),
        },
        "versions": {
            "onchip": onchip.__version__,
            "python": platform.python_version(),
            **facts.packages,
        },
    }


def checked_accuracy(accuracy: float) -> float:
    rule = "a fraction above 0 and up to 1, such as 0.95"
    require(0 < accuracy <= 1, "--target-accuracy", accuracy, rule)
    return float(accuracy)


def not_measured(trial: Trial, reason: str) -> Row:
    asked = {key: getattr(trial, key) for key in ("recipe", "platform", "devices", "batch_size")}
    target = trial.race.accuracy if trial.race else None
    return asked | {"target_accuracy": target, "measured": False, "reason": reason}


def timed(trial: Trial, found: Row, usd_per_hour: float | None) -> Row:
    receipt = found["receipt"]
    return not_measured(trial, "") | {
        "platform": receipt["platform"],
        "devices": receipt["device_count"],
        "measured": True,
        "reason": None,
        "usd_per_million_images": usd_per_million(found["images_per_s"], usd_per_hour),
        **found,
    }


def raced(trial: Trial, seeds: Sequence[Row], usd_per_hour: float | None) -> Row:
    """The median over the seeds, among which a miss counts as for ever."""
    outcomes = seed_outcomes(seeds)
    reached = 2 * sum(outcome["reached"] for outcome in outcomes) > len(outcomes)
    to_target: dict[str, Any] = {"reached": reached, "split": outcomes[0]["split"]}
    for clock in ("cold", "warm"):
        times = [one[f"{clock}_s"] if one["reached"] else math.inf for one in outcomes]
        median, high = statistics.median(times), max(times)
        ends = {"low": min(times), "high": high if high < math.inf else None}
        to_target[f"{clock}_s"] = {"median": median, **ends} if reached else None
        to_target[f"{clock}_usd"] = usd(median, usd_per_hour) if reached else None
    # The seed of middling speed speaks for all, unless another's receipt is worse.
    by_speed = sorted(seeds, key=lambda seed: seed["images_per_s"] or 0)
    middle = by_speed[len(seeds) // 2]
    shown = min([middle, *seeds], key=lambda seed: TRUST.index(seed["receipt"]["verdict"]))
    found = {key: value for key, value in shown.items() if key != "outcome"}
    return timed(trial, found, usd_per_hour) | {"to_target": to_target, "seeds": outcomes}


def seed_outcomes(seeds: Sequence[Row]) -> list[Row]:
    return [
        {"seed": seed["settings"]["seed"], **seed["outcome"], "images_per_s": seed["images_per_s"]}
        for seed in seeds
    ]


def usd(seconds: float, usd_per_hour: float | None) -> float | None:
    return None if usd_per_hour is None else seconds * usd_per_hour / 3600


def usd_per_million(images_per_s: float | None, usd_per_hour: float | None) -> float | None:
    return usd(1e6 / images_per_s, usd_per_hour) if images_per_s else None
