"""`onchip.eval`."""

import contextlib
import os
from typing import Any

from onchip.core.validation import require
from onchip.hardware.select import select
from onchip.hardware.target import Target


def eval(
    run: Any,
    data: Any,
    *,
    split: str | None = None,
    device: str = "auto",
    against: str | None = None,
    devices: int | None = None,
    precision: str = "auto",
    classes: Any = None,
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score a model on labelled data; by default on the images it was not trained on.

    `per_class` and `confusion` (a row for each true class) cover the classes that occur as a
    label or a prediction, in the same order. `against` names a second device, whose answers in
    float32 are compared. `model` is for a run of your own Flax module. `pixels`, `model_classes`
    and `model_config` say what a Keras file does not.
    """
    target, other = _targets(device, against, devices, precision)
    import jax

    from onchip.inference.predictor import compare_devices, infer
    from onchip.models.keras.assume import KerasHints
    from onchip.tasks import task_of

    hints = KerasHints(pixels=pixels, classes=model_classes, config=model_config)
    # Accelerators otherwise multiply float32 with fewer bits.
    with jax.default_matmul_precision("highest") if other else contextlib.nullcontext():
        found = infer(
            run,
            data,
            target,
            module=model,
            classes=classes,
            strict=strict,
            cache=cache,
            split=split,
            scoring=True,
            hints=hints,
            keep_logits=bool(other),
        )
        compared = compare_devices(found, model, other) if other else None
    return {
        **found.answers.metrics,
        "loss": found.answers.loss,
        "count": found.answers.count,
        **found.common(),
        **task_of(found.model.card).details(found.answers),
        "against": compared,
    }


def _targets(
    device: str, against: str | None, count: int | None, precision: str
) -> tuple[Target, Target | None]:
    require(against in (None, "cpu", "gpu", "tpu"), "--against", against, "cpu, gpu or tpu")
    # An accelerator starts first, because a start on the CPU alone leaves it out.
    other = select(against, precision="float32") if against in ("gpu", "tpu") else None
    target = select(device, count=count, precision=precision)
    if against == "cpu":
        import jax

        other = Target("cpu", "float32", tuple(jax.local_devices(backend="cpu")))
    return target, other and Target(other.platform, "float32", other.devices[:1])
