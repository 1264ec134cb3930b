"""`onchip.train`."""

import contextlib
import functools
import os
import time
from typing import Any

from onchip import config
from onchip.benchmarking.prices import Rental
from onchip.core import notes
from onchip.core.errors import HardwareError, Interrupted
from onchip.core.validation import require
from onchip.distributed import cluster
from onchip.distributed.group import ProcessGroup, joined_already
from onchip.hardware.probe import probe
from onchip.hardware.select import check_device, select
from onchip.hardware.target import Target
from onchip.reporting.notebook import with_report
from onchip.training.agreement import SharedSignals
from onchip.training.clock import Clock
from onchip.training.signals import Stop
from onchip.training.teamwork import claimed

PathLike = str | os.PathLike[str]


def train(
    data: Any,
    *,
    recipe: PathLike | None = None,
    model: Any = None,
    out: PathLike | None = None,
    device: str = "auto",
    val: Any = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    precision: str = "auto",
    devices: int | None = None,
    classes: Any = None,
    resume: bool = False,
    strict: bool = False,
    group_by: str | None = None,
    augment: str | None = None,
    fine_tune: bool | None = None,
    from_scratch: bool = False,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: PathLike | None = None,
    cache: PathLike | None = None,
    accumulate: int = 1,
    checkpoint_every: float = 60.0,
    price: float | None = None,
    instance: str | None = None,
    spot: bool = False,
    profile: bool = False,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
) -> dict[str, Any]:
    """Train a classifier, and return the run's record: what `run.json` holds, and its `path`.

    `data` and `val` may be a built-in name, a path, `(images, labels)` arrays, or the two pairs
    that Keras's `load_data` returns. `model` may also be a `flax.nnx.Module` or a Keras model,
    which is left holding the trained weights. Every other argument is the flag of the same name.
    """
    clock, team = Clock(time.perf_counter()), ProcessGroup()
    signals = SharedSignals(team)
    flags = config.flags(
        recipe=recipe,
        model=model,
        val=val,
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        image_size=image_size,
        lr=lr,
        seed=seed,
        group_by=group_by,
        augment=augment,
        fine_tune=fine_tune,
        from_scratch=from_scratch or None,
        pixels=pixels,
        model_classes=model_classes,
        model_config=model_config,
    )
    inputs = config.Inputs(data, val, model, classes, strict, config.cache(cache), model_classes)
    require(accumulate >= 1, "--accumulate", accumulate, "at least 1")
    require(checkpoint_every >= 0, "--checkpoint-every", checkpoint_every, "at least 0")
    rental = Rental(price, instance, spot)
    listed = cluster.from_flags(coordinator, hosts, host_index)
    check_device(device)
    finding = hosts is None and cluster.may_be_detected(probe(ask_driver=False), device)

    @functools.cache
    def start() -> Target:
        def join() -> None:
            team.join(cluster.detect(probe(), device) if finding else listed)

        # Nothing imports JAX before `select` has looked at the machine as it was.
        target = select(device, count=devices, precision=precision, before_backend=join)
        team.check(len({found.process_index for found in target.devices}))
        return target

    with contextlib.ExitStack() as stack:
        remarks = stack.enter_context(notes.collect())
        stack.enter_context(team.together())
        if listed or finding or joined_already():
            start()  # To learn which host writes the run. Alone, a refusal need not wait for JAX.
        writer, earlier = stack.enter_context(claimed(team, out, resume))
        if earlier:
            flags = config.resumed(flags, earlier)
            if earlier["status"] == "finished":
                if not isinstance(data, str) or data != earlier["data"]["source"]:
                    target = start()
                    from onchip.training.resume import check_finished

                    check_finished(writer, earlier, inputs, flags, target)
                notes.say(f"The run in {writer.location} has already finished.")
                return with_report(writer, earlier)
        stack.enter_context(signals.installed())
        try:
            with signals.held():  # An import that is cut short looks like a broken install.
                target = start()
                from onchip.training.stretch import Conditions, run_stretch
            signals.check()
            conditions = Conditions(
                team=team,
                clock=clock,
                signals=signals,
                remarks=remarks,
                accumulate=accumulate,
                checkpoint_every=checkpoint_every,
                rental=rental,
                profile=profile,
            )
            record = run_stretch(inputs, flags, target, writer, earlier, conditions)
        except Stop as stop:
            raise Interrupted(
                f"{stop} stopped the run before its first step, so no work was lost.",
                "To go on, repeat the command.",
            ) from None
    result = with_report(writer, record)
    if result["receipt"]["verdict"] == "contradicted":
        raise HardwareError(
            f"The receipt is contradicted. {result['receipt']['reason']}",
            "The model was kept. Run `onchip doctor` before you rely on this machine.",
            result=result,
        )
    return result
