"""`onchip.export`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from onchip._jax_compat import jax_is_live
from onchip.core.files import write_whole
from onchip.hardware.select import select
from onchip.hardware.target import Target
from onchip.inference.source import ModelSource
from onchip.results import ExportResult
from onchip.runs.folder import MODEL
from onchip.runs.formats import checksum_of
from onchip.runtime.errors import InputError, require, suggest
from onchip.runtime.notes import note
from onchip.storage.bucket import is_address
from onchip.storage.destination import destination

if TYPE_CHECKING:
    from onchip.models.loading import LoadedModel

FORMATS = ("onnx", "bundle", "tflite", "keras", "h5")
KERAS = ("keras", "h5")


def export(
    run: Any,
    *,
    to: str | None = None,
    out: str | os.PathLike[str] | None = None,
    any_size: bool = False,
    int8: bool = False,
    data: Any = None,
    max_loss: float | None = None,
    unknown: bool | None = None,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> ExportResult:
    """Write a model as a file that runs without onchip, after checking it in its runtime.

    The file takes pixels from 0 to 255, and gives probabilities or a number.

    Args:
        run: A run folder, a model file, a pretrained model's name or a Keras model.
        to: "onnx", "bundle", "tflite", "keras" or "h5". By default the suffix of `out`.
        out: The file or the bundle's folder. By default it is in the run's folder.
        any_size: For ONNX: take one uint8 RGB image of any size, and resize it in the file.
        int8: For ONNX, a bundle and LiteRT: quantise the model. It needs `data`.
        data: The data that the model was trained on, for the check on real files. By default the
            run's. For `int8`, its training images calibrate the model and the others score it.
        max_loss: For `int8`: how many points of its score the model may lose. By default 1.
        unknown: Whether to add the outputs `unknown` and `distance`, with the features that they
            need. By default they are added if the model has those, except for Keras.
        model: An instance of your own Flax module, if the run trained one.
        pixels: For a Keras file: the scale of its input, such as "-1..1".
        model_classes: For a Keras file: the class of each output.
        model_config: For a Keras file that holds only weights: its layers, as JSON or a recipe.

    Returns:
        `path`, `to`, `bytes`, `runtime`, `largest_difference` (of the float file from the model),
        `agreement` (with `predict` on real files, or None),
        `input` (its shape), `outputs` (their names), `classes` and `usage` (Python code). With
        `int8` also `accuracy` and `int8`, which give figures `before` and `after`.
    """
    kind = _format(to, out)
    _check_options(kind, any_size, unknown, int8, data, max_loss)
    if not jax_is_live():
        select("cpu")
    import jax

    from onchip.exporting import agreement, bundle
    from onchip.exporting.exporter import export_model
    from onchip.exporting.quantize import Quantization
    from onchip.exporting.usage import usage
    from onchip.inference.selection import select_images
    from onchip.models.keras.assume import KerasHints
    from onchip.models.loading import load_model

    # On an accelerator, float32 products would be rounded more than a faithful export differs.
    with jax.default_device(cpu := jax.local_devices(backend="cpu")[0]):
        hints = KerasHints(pixels=pixels, classes=model_classes, config=model_config)
        loaded = load_model(run, hints)
        card = loaded.model.card
        if not card.classes:
            raise InputError(
                f"{run} is a backbone, which has features but no classes.",
                f"Give it some first: onchip train DATA --model {run}",
            )
        ending = "-int8" * int8 + ("-bundle" if kind == "bundle" else f".{kind}")
        name = out or _default_path(run, loaded, ending)
        path = bundle.check_folder(name) if kind == "bundle" else destination(name, [run])
        given = ModelSource(run, model, pixels, model_classes, model_config)
        source, job = loaded.model, None
        if int8:
            selection = select_images(
                given,
                data,
                scoring=True,
                split=None,
                classes=None,
                label=None,
                strict=False,
                cache=None,
            )
            source, job = (
                selection.model,
                Quantization.of(selection, 1 if max_loss is None else max_loss),
            )
        if unknown is None:
            unknown = bool(source.reference) and kind not in KERAS
            if source.reference and not unknown:
                note("A Keras file cannot say that an image is unknown. The other formats do.")
        if card.label_space.refers and kind in KERAS:
            raise InputError(
                "A Keras file cannot refer answers to a person, so it would not keep the limits "
                "that this model was trained with.",
                "Use --to onnx, bundle or tflite.",
            )
        files = agreement.real_files(loaded.run, data, card)
        made = export_model(
            source,
            model,
            "onnx" if kind == "bundle" else kind,
            any_size=any_size,
            unknown=unknown,
            int8=job,
            run=checksum_of(loaded.run.path / MODEL) if loaded.run else None,
        )
        agreed = None
        if files:
            predictor = given.predictor(source, Target("cpu", "float32", (cpu,)))
            read = (
                agreement.runtime_reader(card)
                if kind == "bundle"
                else agreement.printed_reader(card, any_size)
            )
            agreed = agreement.compare(files, predictor, read, made.runner, made.outputs)
    if kind == "bundle":
        size = bundle.write(path, made.content, card.preprocess)
    else:
        write_whole(path, made.content)
        size = len(made.content)
    if (offset := card.label_space.offset) and kind != "bundle":
        note(
            "The file computes in float32, which is too coarse for these numbers, so it gives "
            f"each less their mean. Add {offset!r}, its metadata's value_offset, in float64."
        )
    return cast(
        ExportResult,
        {
            "path": str(path),
            "to": kind,
            "bytes": size,
            **made.checks,
            "agreement": agreed,
            "input": [None, None, 3] if any_size else list(card.preprocess.shape),
            "outputs": made.outputs,
            "classes": [label.name for label in source.card.classes],
            "usage": usage(card, kind, str(path), made.outputs, any_size),
        },
    )


def _format(to: str | None, out: str | os.PathLike[str] | None) -> str:
    suffix = Path(out).suffix[1:] if out else None
    if not (kind := to or suffix):
        raise InputError(
            "There is no format to export to.", "Pass --to onnx, bundle, tflite, keras or h5."
        )
    if kind not in FORMATS:
        raise InputError(f"Cannot export to {kind!r}.", suggest(kind, FORMATS))
    if out and suffix != kind and kind != "bundle":
        raise InputError(
            f"{out} does not end in .{kind}.", "Programs tell the format by that. Change --out."
        )
    return kind


def _check_options(
    kind: str, any_size: bool, unknown: bool | None, int8: bool, data: Any, max_loss: float | None
) -> None:
    for flag, given in {"--any-size": any_size, "--unknown": unknown, "--int8": int8}.items():
        kinds = ("onnx",) if flag == "--any-size" else ("onnx", "bundle", "tflite")
        if given and kind not in kinds:
            raise InputError(
                f"{flag} is not available for {kind}.", f"Use --to {' or '.join(kinds)}."
            )
    if int8 and data is None:
        raise InputError(
            "--int8 needs images to calibrate and to score on.",
            "Pass the data that the model was trained on as --data.",
        )
    if max_loss is not None and not int8:
        raise InputError("--max-loss is only for --int8.", "Add --int8, or leave it out.")
    require(max_loss is None or 0 <= max_loss <= 100, "--max-loss", max_loss, "from 0 to 100")


def _default_path(run: Any, loaded: "LoadedModel", ending: str) -> Path:
    """In the run's folder, replacing an earlier export. Else here, replacing nothing."""
    if loaded.run and not is_address(run):
        return loaded.run.path / f"model{ending}"
    name = Path(run).name if isinstance(run, str | os.PathLike) else "model"
    path = Path(f"{name.partition('.')[0] or 'model'}{ending}")
    if path.exists():
        raise InputError(f"{path} exists already.", "Choose a name with --out.")
    return path
