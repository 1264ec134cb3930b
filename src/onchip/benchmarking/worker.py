"""The process that `bench` starts for each trial. Only this process imports JAX."""

import functools
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onchip.benchmarking import trials
from onchip.benchmarking.trials import TimeToAccuracy, TrialRequest
from onchip.config import TrainConfig
from onchip.core.allocator import keep_large_blocks
from onchip.core.clock import Clock
from onchip.hardware.select import select
from onchip.hardware.target import Target
from onchip.runtime import notes
from onchip.runtime.errors import InputError, OnchipError
from onchip.training.context import TrainContext


def main() -> None:
    keep_large_blocks()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    send = functools.partial(trials.send, folder)
    try:
        request = pickle.loads((folder / trials.REQUEST).read_bytes())
        send(result=run_trial(request, lambda doing: send(doing=doing)))
    except OnchipError as error:
        send(error={"status": error.exit_status, "cause": error.cause, "fix": error.fix})
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        fix = "Lower --batch-size." if "RESOURCE_EXHAUSTED" in cause else ""
        send(error={"status": 1, "cause": cause, "fix": fix})
    os._exit(0)  # Shutting JAX down cleanly would only use up the budget.


def _end_with_parent() -> None:
    """Exit when the parent does, even if it is killed: it holds the other end of stdin."""
    if sys.platform == "win32":  # There a pending read of stdin blocks the loading of libraries.
        import psutil

        psutil.Process(psutil.Process().ppid()).wait()
    else:
        os.read(0, 1)
    os._exit(1)


def run_trial(request: TrialRequest, report_status: Callable[[str], None]) -> dict[str, Any]:
    trial = request.trial
    clock = Clock(time.perf_counter() - (time.time() - request.started))
    target = select(trial.platform, count=trial.devices, precision=trial.precision)
    with notes.collect() as collected:
        if trial.to_accuracy:
            found = _time_to_accuracy(request, trial.to_accuracy, target, clock, report_status)
        else:
            from onchip.benchmarking.measure import synthetic_setup, time_steps

            setup, weights = synthetic_setup(trial, target)
            limits = {"seconds": request.seconds, "deadline": request.deadline}
            found = time_steps(setup, weights, clock, report_status, **limits) | {"data": None}
    return found | {"notes": collected}


def _time_to_accuracy(
    request: TrialRequest,
    wanted: TimeToAccuracy,
    target: Target,
    clock: Clock,
    report_status: Callable[[str], None],
) -> dict[str, Any]:
    from onchip.benchmarking.measure import time_to_accuracy
    from onchip.pipeline.prepare import build_setup

    trial = request.trial
    config = TrainConfig(
        data=wanted.data,
        recipe=trial.recipe,
        epochs=wanted.epochs,
        batch_size=trial.batch_size,
        image_size=trial.image_size,
        seed=request.seed,
    )
    report_status("reading the data")
    context = TrainContext(clock)
    setup = build_setup(config, target, context, cache_features=False)  # It does all the work.
    if not setup.card.label_space.exclusive:
        raise InputError(
            f"{setup.data.source} has several labels or a number for each image, so it has no "
            "accuracy to reach.",
            "Run `onchip train` on each machine, and give the runs to `onchip compare`.",
        )
    data = {"source": setup.data.source, "fingerprint": setup.data.fingerprint}
    found = time_to_accuracy(setup, context, report_status, wanted.accuracy)
    return found | {"recipe": setup.recipe_name, "data": data}
