"""The process that `bench` starts for each trial. Only this side starts JAX."""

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
from onchip.core import notes
from onchip.core.allocator import keep_large_blocks
from onchip.core.errors import OnchipError
from onchip.hardware.select import select
from onchip.hardware.target import Target
from onchip.training.context import Clock


def main() -> None:
    keep_large_blocks()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    tell = functools.partial(trials.tell, folder)
    try:
        order = pickle.loads((folder / trials.ORDER).read_bytes())
        tell(result=carry_out(order, lambda doing: tell(doing=doing)))
    except OnchipError as error:
        tell(error={"status": error.exit_status, "cause": error.cause, "fix": error.fix})
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        fix = "Lower --batch-size." if "RESOURCE_EXHAUSTED" in cause else ""
        tell(error={"status": 1, "cause": cause, "fix": fix})
    os._exit(0)  # Taking JAX down in good order would only spend the budget.


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, so not even its sudden death leaves an orphan."""
    if sys.platform == "win32":  # There a pending read of stdin blocks the loading of libraries.
        import psutil

        psutil.Process(os.getppid()).wait()
    else:
        os.read(0, 1)
    os._exit(1)


def carry_out(order: TrialRequest, tell: Callable[[str], None]) -> dict[str, Any]:
    trial = order.trial
    clock = Clock(time.perf_counter() - (time.time() - order.started))
    target = select(trial.platform, count=trial.devices, precision=trial.precision)
    with notes.collect() as remarks:
        if trial.race:
            found = _race(order, trial.race, target, clock, tell)
        else:
            from onchip.benchmarking.measure import synthetic_job, time_steps

            setup, weights = synthetic_job(trial, target)
            limits = {"seconds": order.seconds, "deadline": order.deadline}
            found = time_steps(setup, weights, clock, tell, **limits) | {"data": None}
    return found | {"notes": remarks}


def _race(
    order: TrialRequest,
    race: TimeToAccuracy,
    target: Target,
    clock: Clock,
    tell: Callable[[str], None],
) -> dict[str, Any]:
    from onchip.benchmarking.measure import time_to_accuracy
    from onchip.training.prepare import build_setup

    trial = order.trial
    config = TrainConfig(
        data=race.data,
        recipe=trial.recipe,
        epochs=race.epochs,
        batch_size=trial.batch_size,
        image_size=trial.image_size,
        seed=order.seed,
    )
    tell("reading the data")
    setup = build_setup(config, target, clock)
    data = {"source": setup.data.source, "fingerprint": setup.data.fingerprint}
    found = time_to_accuracy(setup, clock, tell, race.accuracy)
    return found | {"recipe": setup.recipe_name, "data": data}
