"""A few lines of Python that use an export without onchip."""

import math

from onchip.exporting.reading import reading
from onchip.runs.model import ModelCard
from onchip.runtime.onnx_file import REFER, UNKNOWN

KERAS = "keras, numpy as np  # Without TensorFlow, set KERAS_BACKEND=jax."
FROM_ZIP = 'with zipfile.ZipFile({path}) as file:\n    about = json.loads(file.read("onchip.json"))'
OPENING = {
    "onnx": (
        "import json, numpy as np, onnxruntime",
        "model = onnxruntime.InferenceSession({path})",
        'about = json.loads(model.get_modelmeta().custom_metadata_map["onchip"])',
    ),
    "tflite": (
        "import json, zipfile, numpy as np\nfrom ai_edge_litert.interpreter import Interpreter",
        "model = Interpreter({path}).get_signature_runner()",
        FROM_ZIP,
    ),
    "keras": (
        f"import json, zipfile, {KERAS}",
        "model = keras.models.load_model({path}, compile=False)",
        FROM_ZIP,
    ),
    "h5": (
        f"import json, h5py, {KERAS}",
        "model = keras.models.load_model({path}, compile=False)",
        'with h5py.File({path}) as file:\n    about = json.loads(file.attrs["onchip"])',
    ),
}
ANSWER = {
    "single": "print(classes[probabilities.argmax()])",
    "multi": 'print([c for c, p, t in zip(classes, probabilities, about["thresholds"]) if p >= t])',
    "anomaly": "print(classes[probabilities.argmax()], score)",
    "number": "print(classes[0], value[0])",
}
WITH_OFFSET = 'print(classes[0], about["value_offset"] + float(value_minus_mean[0]))'


UNKNOWN_ANSWER = """\
if unknown:
    print("Unknown: this image is unlike the training images.")"""
REFER_ANSWER = """\
if refer:
    print("Referred: a person should decide.")"""
BUNDLE = """\
import sys
sys.path.insert(0, {folder})
import onchip_runtime
model = onchip_runtime.load({folder})
print(model.predict("image.jpg")[0])"""


def usage(card: ModelCard, kind: str, path: str, outputs: list[str], any_size: bool) -> str:
    """The code for a file of the format `kind`, whose outputs have the names `outputs`."""
    if kind == "bundle":
        return BUNDLE.format(folder=ascii(path))
    imports, *opening = (line.format(path=ascii(path)) for line in OPENING[kind])
    image_imports, to_pixels = preparing(card, any_size)
    one_column = card.head == "sigmoid" and kind in ("keras", "h5")
    answer = WITH_OFFSET if card.label_space.offset else ANSWER[card.task]
    lines = [
        imports,
        image_imports,
        *opening,
        'classes = [c["name"] for c in about["classes"]]',
        'path = "image.jpg"',
        to_pixels,
        *_running(kind, outputs),
        *[UNKNOWN_ANSWER] * (UNKNOWN in outputs),
        *[REFER_ANSWER] * (REFER in outputs),
        "print(classes[int(probabilities[0] > 0.5)])" if one_column else answer,
    ]
    return "\n".join(lines)


def preparing(card: ModelCard, any_size: bool) -> tuple[str, str]:
    """The imports but NumPy's, and the statements that read the file `path` into `pixels`."""
    mode = "L" if card.preprocess.channels == 1 and not any_size else "RGB"
    imports, read_image = reading(card.preprocess, mode)
    fitting = ["pixels = np.asarray(image)[None]"] if any_size else _resizing(card)
    return imports, "\n".join([read_image, *fitting])


def _running(kind: str, outputs: list[str]) -> list[str]:
    if kind in ("keras", "h5"):
        return [f"{outputs[0]} = model.predict(pixels)[0]"]
    if kind == "onnx":
        picks = (f"{name} = outputs[{place}][0]" for place, name in enumerate(outputs))
        return ['outputs = model.run(None, {"pixels": pixels})', *picks]
    picks = (f'{n} = outputs["{n}"][0{", 0" * bool(place)}]' for place, n in enumerate(outputs))
    return ["outputs = model(pixels=pixels)", *picks]


def _resizing(card: ModelCard) -> list[str]:
    """What `decode.fit` does."""
    how = card.preprocess
    size, method = (how.width, how.height), f"Image.{how.interpolation.upper()}"
    across, down = (math.floor(side / how.crop_fraction) for side in size)
    to_array = f"pixels = np.asarray(image, np.float32).reshape{1, *how.shape}  # 0 to 255"
    if how.fit == "squash" and how.crop_fraction == 1:
        return [f"image = image.resize({size}, {method})", to_array]
    resize = "image.resize(" if how.fit == "squash" else "ImageOps.cover(image, "
    return [
        f"image = {resize}{across, down}, {method})",
        f"left, top = round((image.width - {size[0]}) / 2), round((image.height - {size[1]}) / 2)",
        f"image = image.crop((left, top, left + {size[0]}, top + {size[1]}))",
        to_array,
    ]
