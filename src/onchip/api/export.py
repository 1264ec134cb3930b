"""`onchip.export`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onchip._jax_compat import jax_is_live
from onchip.core.errors import InputError, suggest
from onchip.core.files import write_whole
from onchip.hardware.select import select
from onchip.storage.bucket import is_address
from onchip.storage.destination import destination

if TYPE_CHECKING:
    from onchip.models.loading import LoadedModel

FORMATS = ("onnx", "tflite", "keras", "h5")


def export(
    run: Any,
    *,
    to: str | None = None,
    out: str | os.PathLike[str] | None = None,
    any_size: bool = False,
    unknown: bool = False,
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
    for flag, given, kinds in (
        ("--any-size", any_size, FORMATS[:1]),
        ("--unknown", unknown, FORMATS[:2]),
    ):
        if given and kind not in kinds:
            raise InputError(
                f"{flag} is not available for {kind}.", f"Use --to {' or '.join(kinds)}."
            )
    if not jax_is_live():
        select("cpu")
    import jax

    from onchip.exporting.exporter import export_model
    from onchip.exporting.usage import usage
    from onchip.models.keras.assume import KerasHints
    from onchip.models.loading import load_model

    # On an accelerator, float32 products would be rounded more than a faithful export differs.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        loaded = load_model(
            run, KerasHints(pixels=pixels, classes=model_classes, config=model_config)
        )
        card = loaded.model.card
        if not card.classes:
            raise InputError(
                f"{run} is a backbone, which has features but no classes.",
                f"Give it some first: onchip train DATA --model {run}",
            )
        path = destination(out or _default_path(run, loaded, kind), [run])
        made = export_model(loaded.model, model, kind, any_size=any_size, unknown=unknown)
    write_whole(path, made.content)
    return {
        "path": str(path),
        "to": kind,
        "bytes": path.stat().st_size,
        **made.checks,
        "input": [None, None, 3] if any_size else list(card.preprocess.shape),
        "outputs": made.outputs,
        "classes": [label.name for label in card.classes],
        "usage": usage(card, kind, str(path), made.outputs, any_size),
    }


def _format(to: str | None, out: str | os.PathLike[str] | None) -> str:
    suffix = Path(out).suffix[1:] if out else None
    if not (kind := to or suffix):
        raise InputError("There is no format to export to.", "Pass --to onnx, tflite, keras or h5.")
    if kind not in FORMATS:
        raise InputError(f"Cannot export to {kind!r}.", suggest(kind, FORMATS))
    if out and suffix != kind:
        raise InputError(
            f"{out} does not end in .{kind}.", "Programs tell the format by that. Change --out."
        )
    return kind


def _default_path(run: Any, loaded: "LoadedModel", kind: str) -> Path:
    """In the run's folder, replacing an earlier export. Else here, replacing nothing."""
    if loaded.run and not is_address(run):
        return loaded.run.path / f"model.{kind}"
    name = Path(run).name if isinstance(run, str | os.PathLike) else "model"
    path = Path(f"{name.partition('.')[0] or 'model'}.{kind}")
    if path.exists():
        raise InputError(f"{path} exists already.", "Choose a name with --out.")
    return path
