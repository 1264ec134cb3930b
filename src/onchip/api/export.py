"""`onchip.export`."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onchip._jax_compat import jax_is_live
from onchip.core.errors import InputError, suggest
from onchip.core.files import replacing
from onchip.hardware.select import select
from onchip.runs import formats
from onchip.storage.bucket import is_address
from onchip.storage.destination import destination

if TYPE_CHECKING:
    from onchip.models.loading import LoadedModel

FORMATS = ("onnx", "keras", "h5")


def export(
    run: Any,
    *,
    to: str | None = None,
    out: str | os.PathLike[str] | None = None,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Write a model as ONNX, .keras or .h5, once it has been run in that format and compared.

    The export takes float32 pixels from 0 to 255 and gives probabilities. `to` may be left to the
    suffix of `out`. `model` is for a run of your own Flax module. `pixels`, `model_classes` and
    `model_config` say what a Keras file does not.
    """
    kind = _format(to, out)
    if not jax_is_live():
        select("cpu")
    import jax

    from onchip.exporting.usage import usage
    from onchip.models.keras.assume import KerasHints
    from onchip.models.loading import load_model

    # On an accelerator, float32 products would be rounded more than a faithful export differs.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        saved = load_model(
            run, KerasHints(pixels=pixels, classes=model_classes, config=model_config)
        )
        card = saved.model.card
        if not card.classes:
            raise InputError(
                f"{run} is a backbone, which has features but no classes.",
                f"Give it some first: onchip train DATA --model {run}",
            )
        path = destination(out or _default_path(run, saved, kind), [run])
        with replacing(path) as scratch:
            runtime, difference = _write(saved, model, kind, scratch)
    return {
        "path": str(path),
        "to": kind,
        "bytes": path.stat().st_size,
        "runtime": runtime,
        "largest_difference": difference,
        "input": list(card.preprocess.shape),
        "classes": [label.name for label in card.classes],
        "usage": usage(card, kind, str(path)),
    }


def _format(to: str | None, out: str | os.PathLike[str] | None) -> str:
    suffix = Path(out).suffix[1:] if out else None
    if not (kind := to or suffix):
        raise InputError("There is no format to export to.", "Pass --to onnx, keras or h5.")
    if kind not in FORMATS:
        raise InputError(f"Cannot export to {kind!r}.", suggest(kind, FORMATS))
    if out and suffix != kind:
        raise InputError(f"{out} does not end in .{kind}.", "Programs go by that; rename --out.")
    return kind


def _default_path(run: Any, saved: "LoadedModel", kind: str) -> Path:
    """In the run's folder, where an earlier export gives way; else here, where nothing does."""
    if saved.run and not is_address(run):
        return saved.run.path / f"model.{kind}"
    name = Path(run).name if isinstance(run, str | os.PathLike) else "model"
    path = Path(f"{name.partition('.')[0] or 'model'}.{kind}")
    if path.exists():
        raise InputError(f"{path} exists already.", "Choose a name with --out.")
    return path


def _write(saved: "LoadedModel", module: Any, kind: str, path: Path) -> tuple[str, float]:
    from onchip.exporting import verify
    from onchip.models.loading import network_builder
    from onchip.ops.context import Compute

    model, card = saved.model, saved.model.card
    network_for = functools.cache(network_builder(card, module))
    network_for(Compute()).check_fit(model.params, model.state)
    # The scaling is inside the export, so what is left to do is the resizing.
    fitting = dataclasses.replace(card.preprocess, mean=(0.0,), std=(1.0,))
    about = {"classes": list(map(dataclasses.asdict, card.classes))}
    metadata = formats.dump_json(about | {"preprocess": dataclasses.asdict(fitting)}, indent=None)
    if kind == "onnx":
        from onchip.exporting import onnx

        onnx.write(model, network_for(Compute(plain=True)), metadata, path)
        exported, runtime = onnx.load(path)
    else:
        from onchip.exporting import keras

        (keras.write_keras if kind == "keras" else keras.write_h5)(model, metadata, path)
        exported, runtime = keras.load(path, f".{kind}")
    return runtime, verify.largest_difference(model, network_for(Compute()), exported, runtime)
