"""A few lines of Python that use an export without onchip."""

import math

from onchip.runs.model import ModelCard

OPENING = {
    "onnx": (
        "import json, numpy as np, onnxruntime",
        "model = onnxruntime.InferenceSession({path})",
        'classes = json.loads(model.get_modelmeta().custom_metadata_map["classes"])',
    ),
    "keras": (
        "import json, zipfile, keras, numpy as np",
        "model = keras.models.load_model({path}, compile=False)",
        "with zipfile.ZipFile({path}) as file:\n"
        '    classes = [c["name"] for c in json.loads(file.read("onchip.json"))["classes"]]',
    ),
    "h5": (
        "import json, h5py, keras, numpy as np",
        "model = keras.models.load_model({path}, compile=False)",
        "with h5py.File({path}) as file:\n"
        '    classes = [c["name"] for c in json.loads(file.attrs["onchip"])["classes"]]',
    ),
}


def usage(card: ModelCard, kind: str, path: str) -> str:
    imports, *opening = (line.format(path=ascii(path)) for line in OPENING[kind])
    height, width, channels = card.preprocess.shape
    mode = "L" if channels == 1 else "RGB"
    run = 'model.run(None, {"pixels": pixels})[0]' if kind == "onnx" else "model.predict(pixels)"
    lone = card.head == "sigmoid" and kind != "onnx"
    lines = [
        imports + "  # Without TensorFlow, set KERAS_BACKEND=jax." * (kind != "onnx"),
        "from PIL import Image, ImageOps",
        *opening,
        f'image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("{mode}")',
        *_fitting(card),
        f"pixels = np.asarray(image, np.float32).reshape{1, height, width, channels}  # 0 to 255",
        f"probabilities = {run}[0]",
        f"print(classes[{'int(probabilities[0] > 0.5)' if lone else 'probabilities.argmax()'}])",
    ]
    return "\n".join(lines)


def _fitting(card: ModelCard) -> list[str]:
    """What `decode.fit` does."""
    how = card.preprocess
    size, method = (how.width, how.height), f"Image.{how.interpolation.upper()}"
    across, down = (math.floor(side / how.crop_fraction) for side in size)
    if how.fit == "squash" and how.crop_fraction == 1:
        return [f"image = image.resize({size}, {method})"]
    resize = "image.resize(" if how.fit == "squash" else "ImageOps.cover(image, "
    return [
        f"image = {resize}{across, down}, {method})",
        f"left, top = round((image.width - {size[0]}) / 2), round((image.height - {size[1]}) / 2)",
        f"image = image.crop((left, top, left + {size[0]}, top + {size[1]}))",
    ]
