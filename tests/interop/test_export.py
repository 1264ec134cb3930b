"""Exports give the model's answers in their own runtime, or are not written."""

import dataclasses
import importlib
import json
import typing
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from small_models import CARDS, CLASSES, PHOTOS, stored
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.exporting.verify import probes
from onchip.models.loading import load_model
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, Reference, encode_model
from onchip.runtime.decode import fit
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.unknown import build_reference

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.slow


FUSED_IN_ONNX = {
    "mobilenetv3": {"HardSwish", "HardSigmoid", "Softmax"},
    "convnext": {"LayerNormalization"},
    "vit": {"LayerNormalization"},
}
FUSED_IN_LITERT = {"mobilenetv3": {"HARD_SWISH", "DEPTHWISE_CONV_2D"}, "vit": {"GELU"}}


@pytest.mark.parametrize("name", [name for name in CARDS if name != "resnet18"])
def test_onnx_of_each_architecture(tmp_path, name):
    result = onchip.export(stored(tmp_path, name), out=tmp_path / "m.onnx")
    assert result["largest_difference"] < (1e-2 if name == "number" else 1e-4)
    graph = onnx.load(result["path"]).graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    kinds = [node.op_type for node in graph.node]
    assert set(kinds) >= FUSED_IN_ONNX.get(name, set())
    if name == "efficientnet":
        assert kinds.count("Transpose") == 1


@pytest.mark.parametrize(
    "name", ["classic", "modern", "mobilenetv3", "mobilenetv4", "convnext", "vit", "ensemble"]
)
def test_tflite_of_each_architecture(litert, tmp_path, name):
    result = onchip.export(stored(tmp_path, name), out=tmp_path / "m.tflite")
    assert result["largest_difference"] < 1e-4
    kinds = {op["op_name"] for op in litert(result["path"])._get_ops_details()}
    assert kinds >= FUSED_IN_LITERT.get(name, set())
    with zipfile.ZipFile(result["path"]) as file:
        assert file.read("labels.txt").decode().splitlines() == result["classes"]


@pytest.mark.parametrize(
    ("name", "to"), [("classic", "h5"), ("modern", "h5"), ("multi", "h5"), ("number", "keras")]
)
def test_keras_exports_load_again_as_the_same_model(
    keras, probabilities, tmp_path, capsys, name, to
):
    path = stored(tmp_path, name)
    onchip.export(path, out=tmp_path / f"m.{to}")
    before, after = load_model(path).model, load_model(tmp_path / f"m.{to}").model
    for key in ("classes", "task", "thresholds", "value_mean"):
        assert getattr(after.card, key) == getattr(before.card, key)
    assert after.card.preprocess == dataclasses.replace(PHOTOS, mean=(0,), std=(1,))
    found, wanted = (probabilities(model, probes(PHOTOS.shape)) for model in (after, before))
    np.testing.assert_allclose(found, wanted, 1e-6, 1e-5)
    assert "Assuming" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("resnet18", "h5"),
        ("mobilenetv3", "h5"),
        ("mobilenetv4", "h5"),
        ("efficientnet", "h5"),
        ("convnext", "h5"),
    ],
)
def test_keras_layers_of_each_architecture(keras, tmp_path, name, to):
    assert (
        onchip.export(stored(tmp_path, name), out=tmp_path / f"m.{to}")["largest_difference"] < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sigmoid", "onnx"),
        ("sigmoid", "keras"),
        ("sigmoid", "h5"),
        ("multi", "tflite"),
        ("number", "onnx --any-size"),
    ],
)
def test_the_printed_lines_agree_with_predict(
    keras, request, tmp_path, monkeypatch, capsys, name, flags
):
    to = flags.split()[0]
    if to == "tflite":
        request.getfixturevalue("litert")
    monkeypatch.chdir(tmp_path)
    path, scope = stored(tmp_path, name), {}
    Image.fromarray(np.uint8(probes((24, 60, 3))[1])).save("image.jpg", "png")
    text = CliRunner().invoke(app, ["export", str(path), "--to", *flags.split()]).stdout
    assert f"Wrote {name}.{to}" in text
    assert "largest difference" in text
    exec("if True:" + text.partition("To use it:")[2], scope)
    (wanted,) = onchip.predict(path, "image.jpg", device="cpu")["predictions"]
    printed = capsys.readouterr().out.splitlines()[-1]
    if name == "sigmoid":
        last = scope["probabilities"][-1]
        assert printed == wanted["label"]
        assert max(last, 1 - last) == pytest.approx(wanted["confidence"], abs=0.01)
    elif name == "multi":
        assert printed == str([c.name for c in CLASSES if c.name in wanted["labels"]]) != "[]"
    else:
        assert float(printed.removeprefix("cat ")) == pytest.approx(wanted["value"], abs=0.2)
    with pytest.raises(onchip.InputError, match="exists already"):
        onchip.export(path, to=to)


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_the_unknown_output_follows_the_reference(request, tmp_path, to):
    pixels = probes(PHOTOS.shape)
    features = ((pixels - PHOTOS.mean) / PHOTOS.std).reshape(6, -1).astype(np.float32)
    rows = build_reference(features[:2], features).features
    reference = Reference(rows, 0.05)
    if to == "tflite":
        request.getfixturevalue("litert")
    path = stored(tmp_path, "multi", reference)
    plain = onchip.export(path, out=tmp_path / f"plain.{to}", unknown=False)
    assert plain["outputs"] == ["probabilities"]
    result = onchip.export(path, out=tmp_path / f"m.{to}")
    assert result["outputs"] == ["probabilities", "unknown", "distance"]
    writer = importlib.import_module("onchip.exporting." + {"tflite": "litert"}.get(to, to))
    _, flags, distances = writer.load((tmp_path / f"m.{to}").read_bytes()).run(pixels)
    assert flags.tolist() == [False] * 2 + [True] * 4
    np.testing.assert_allclose(distances, reference.distances(features), atol=1e-5)


@pytest.mark.parametrize("output", ["refer", "score"])
def test_litert_refers_and_scores_anomalies(litert, tmp_path, output):
    options = CARDS["vit"]["options"] | {"memory": [5, 4]}
    anomalies = {
        "architecture": "patch_memory",
        "task": "anomaly",
        "classes": CLASSES[:2],
        "options": options,
    }
    whole = dataclasses.replace(PHOTOS, fit="squash", crop_fraction=1.0)
    rule = {"refer_below": 0.0, "refer_from": (2.0, 0.1, 2.0)}
    path = stored(
        tmp_path, "classic", preprocess=whole, **(anomalies if output == "score" else rule)
    )
    assert onchip.export(path, out=tmp_path / "m.tflite")["outputs"] == ["probabilities", output]
    pixels, writer = probes(whole.shape), importlib.import_module("onchip.exporting.litert")
    wanted = [float(p[output]) for p in onchip.load(path, device="cpu").predict(np.uint8(pixels))]
    np.testing.assert_allclose(
        writer.load((tmp_path / "m.tflite").read_bytes()).run(pixels)[1], wanted, rtol=1e-3
    )
    assert any(wanted)


def reference_of(path):
    """One to which the first two `probes` are known."""
    features = onchip.load(path, device="cpu").embed(np.uint8(probes(PHOTOS.shape)))
    return build_reference(features[:2], features[:2])


@pytest.mark.parametrize("name", ["mobilenetv3", "mobilenetv4"])
def test_opencv_4_runs_the_mobile_networks(tmp_path, probabilities, name):
    cv2, pixels = pytest.importorskip("cv2"), probes(PHOTOS.shape)[:1]
    path = stored(tmp_path, name, reference_of(stored(tmp_path, name)))
    network = cv2.dnn.readNetFromONNX(onchip.export(path, out=tmp_path / "m.onnx")["path"])
    network.setInput(pixels)
    wanted = probabilities(load_model(path).model, pixels)
    np.testing.assert_allclose(network.forward("probabilities"), wanted, atol=1e-5)


def test_mediapipe_classifies_with_the_names_of_the_classes(litert, tmp_path):
    mediapipe = pytest.importorskip("mediapipe")
    how = dataclasses.replace(PHOTOS, fit="squash", crop_fraction=1.0)
    reference = reference_of(stored(tmp_path, "mobilenetv4", preprocess=how))
    path = stored(tmp_path, "mobilenetv4", reference, preprocess=how)
    file = onchip.export(path, out=tmp_path / "m.tflite")["path"]
    images = np.uint8(probes(how.shape))[[0, 5]]
    with mediapipe.tasks.vision.ImageClassifier.create_from_model_path(file) as classifier:
        for image, wanted in zip(
            images, onchip.load(path, device="cpu").predict(images), strict=True
        ):
            heads = classifier.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, image))
            found = {
                head.head_name: {c.category_name: c.score for c in head.categories}
                for head in heads.classifications
            }
            assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-4)
            assert found["unknown"] == {"unknown": float(wanted["unknown"])}


def choices(name):
    return typing.get_args(typing.get_type_hints(Preprocess)[name])


@pytest.mark.parametrize("interpolation", choices("interpolation"))
@pytest.mark.parametrize("how", choices("fit"))
@pytest.mark.parametrize(("channels", "fraction"), [(3, 1.0), (1, 0.875)])
def test_resizing_in_the_file_gives_the_pixels_of_decode(how, interpolation, channels, fraction):
    from onchip.exporting.onnx.resize import add_resizing
    from onchip.exporting.onnx.translate import translate

    preprocess = Preprocess(
        height=20,
        width=28,
        channels=channels,
        fit=how,
        crop_fraction=fraction,
        interpolation=interpolation,
    )
    model = translate(lambda _, x: {"same": x}, (), preprocess.shape)
    add_resizing(model, preprocess)
    session, rng = onnxruntime.InferenceSession(model.SerializeToString()), np.random.default_rng(0)
    for size in [(1, 1), (20, 28), (40, 56), (3, 301), *rng.integers(1, 150, (30, 2))]:
        image = rng.integers(40, 216, (*size, 3), np.uint8)  # No filter overshoots 0 or 255.
        errors = np.abs(
            session.run(None, {"pixels": image[None]})[0][0]
            - fit(Image.fromarray(image), preprocess)
        )
        # A centre that is exactly between two pixels can take either.
        ties = interpolation == "nearest" and not all(side % 2 for side in size)
        assert np.median(errors) == 0 if ties else errors.mean() < 0.5, size


def test_a_wrong_export_is_not_written_and_the_old_file_stays(tmp_path, monkeypatch):
    from onchip.exporting.onnx.rules import RULES

    path, out = stored(tmp_path, "classic"), tmp_path / "m.onnx"
    out.write_bytes(b"old")
    monkeypatch.setitem(RULES, "tanh", RULES["logistic"])
    with pytest.raises(onchip.OnchipError, match="was not written"):
        onchip.export(path, out=out)
    assert (out.read_bytes(), len(list(tmp_path.iterdir()))) == (b"old", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass --to"),
        ({"to": "onxx"}, "Did you mean 'onnx'"),
        ({"to": "h5", "out": "m.keras"}, r"end in \.h5"),
        ({"to": "keras"}, "--to onnx"),
        ({"to": "tflite", "any_size": True}, "--any-size is not available for tflite"),
        ({"to": "h5", "unknown": True}, "--to onnx or bundle or tflite"),
        ({"to": "onnx", "unknown": True}, "stores no training features"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(onchip.InputError, match=message):
        onchip.export(stored(tmp_path, "vit"), **options)


def test_a_flax_module_exports_with_its_class_names(tmp_path):
    class Net(nnx.Module):
        def __init__(self):
            start = {"kernel_init": nnx.initializers.constant(0.1), "rngs": nnx.Rngs(0)}
            self.conv, self.drop = nnx.Conv(3, 2, (3, 3), **start), nnx.Dropout(0.5)
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
            self.out = nnx.Param(jnp.linspace(-0.1, 0.1, 180).reshape(60, 3))

        def __call__(self, x):
            x = nnx.avg_pool(nnx.silu(self.norm(self.conv(x))), (2, 2), (2, 2))
            return self.drop(x.reshape(len(x), -1)) @ self.out[...]

    from onchip.models.custom import from_flax

    card, module = ModelCard(architecture="flax", classes=CLASSES, preprocess=PHOTOS), Net()
    path = tmp_path / "m.safetensors"
    path.write_bytes(
        b"".join(encode_model(Model(card, *from_flax(module, card, Compute()).init(0))))
    )
    result = onchip.export(path, out=tmp_path / "m.onnx", model=module)
    stated = onnxruntime.InferenceSession(result["path"]).get_modelmeta().custom_metadata_map
    assert json.loads(stated["classes"]) == [c.name for c in CLASSES]
    assert json.loads(stated["onchip"])["preprocess"]["crop_fraction"] == 0.8


OPERATIONS = {
    "activations": lambda x: (
        sum(
            f(x)
            for f in (jax.nn.softplus, jax.nn.relu6, jax.nn.selu, jax.nn.mish, jax.nn.hard_swish)
        )
        + jax.nn.gelu(x, approximate=False)
    ),
    "nearly an activation": lambda x: jnp.clip(4 * x, 0, 6.1) + x * jnp.clip(x / 5 + 0.5, 0, 1),
    "softmax of another axis": lambda x: jax.nn.softmax(x, 1) + jax.nn.softmax(x),
    "layout": lambda x: jnp.pad(
        x.transpose(0, 2, 1, 3)[:, ::-1, 1::2], ((0, 0), (1, 2), (0, 1), (0, 0))
    ),
    "pieces": lambda x: (
        jnp.stack(jnp.split(x, 2, 1)[::-1], -1).min(2)
        * jnp.unstack(x, axis=1)[1].max((1, 2))[:, None, None, None]
    ),
    "beside a constant": lambda x: jnp.concatenate(
        [jnp.ones((len(x), 1, 6, 3)), jnp.tile(x, (1, 2, 1, 1))], 1
    ),
    "products": lambda x: jnp.einsum("bijc,bikc->bjk", x, x) @ jnp.arange(6.0),
    "resizing": lambda x: sum(
        jax.image.resize(x, (len(x), 5, 4, 3), how) for how in ("nearest", "linear")
    ),
    "indexing": lambda x: jax.lax.dynamic_slice_in_dim(x, 1, 2, 1)[:, :, np.array([4, 0])],
    "windows": lambda x: (
        nnx.max_pool(x, (3, 2), (2, 1), "SAME")
        + nnx.avg_pool(x, (3, 2), (2, 1), "SAME", count_include_pad=False)
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_of_users_modules_translate(name):
    from onchip.exporting.onnx.translate import translate

    def function(weights, x):
        return {"y": OPERATIONS[name](x).reshape(len(x), -1)}

    session = onnxruntime.InferenceSession(translate(function, (), (4, 6, 3)).SerializeToString())
    x = np.random.default_rng(0).normal(size=(3, 4, 6, 3)).astype(np.float32)
    wanted = jax.jit(function)((), x)["y"]
    for count in (1, 3):
        np.testing.assert_allclose(
            session.run(None, {"pixels": x[:count]})[0], wanted[:count], 1e-4, 1e-5
        )


@pytest.mark.parametrize(
    ("operation", "message"),
    [(lambda x: jnp.sort(x), "lax.sort"), (lambda x: x - x.mean(0), "over the batch")],
)
def test_what_does_not_translate_is_named(operation, message):
    from onchip.exporting.onnx.translate import translate

    with pytest.raises(onchip.InputError, match=message):
        translate(lambda _, x: {"y": operation(x)}, (), (2, 2, 1))
