"""Exports give the model's answers in their own runtime, or are not written."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.core.images import ImageClass, Preprocess
from onchip.exporting.verify import probes
from onchip.models.loading import load_model
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, encode_model

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

CLASSES = tuple(map(ImageClass.of, ("cat", "Füchse", 'a "dog"')))
PHOTOS = Preprocess(
    height=10, width=12, channels=3, fit="crop", crop_fraction=0.8, mean=(90, 100, 110), std=(60,)
)
CLASSIC = [
    {"type": "batch_norm"},
    {"type": "conv", "filters": 4, "size": 2, "padding": "same", "activation": "elu", "pool": 2},
    {"type": "dropout", "rate": 0.5},
    {"type": "dense", "units": 8, "activation": "gelu"},
]
MODERN = [
    {"type": "whiten"},
    {"type": "block", "filters": 4, "stride": 2, "pool": 2, "activation": "tanh"},
    {"type": "global_pool"},
]
CARDS = {
    "classic": {"options": {"layers": CLASSIC}, "temperature": 2.0},
    "modern": {"options": {"layers": MODERN, "views": ["mirror", "shift"]}},
    "sigmoid": {"options": {"layers": []}, "head": "sigmoid", "classes": CLASSES[:2]},
    "resnet18": {"architecture": "resnet18"},
    "vit": {
        "architecture": "vit",
        "options": dict(width=8, depth=2, heads=2, mlp_width=8, patch=2, grid=3, pool="token+mean"),  # noqa: C408
    },
}


def stored(folder, name):
    """A model file in which no weight is neutral."""
    usual = {"architecture": "stack", "classes": CLASSES, "preprocess": PHOTOS}
    card, rng = ModelCard(**usual | CARDS[name]), np.random.default_rng(0)

    def drawn(name, like):
        if name.endswith(("variance", "scale", "seen")):
            return np.asarray(rng.uniform(0.5, 1, like.shape), np.float32)
        bound = (6 / np.prod(like.shape[:-1])) ** 0.5 if like.ndim > 1 else 0.3
        return (rng.random(like.shape, np.float32) * 2 - 1) * np.float32(bound)

    weights = (
        {n: drawn(n, like) for n, like in own.items()} for own in build(card, Compute()).shapes
    )
    (folder / f"{name}.safetensors").write_bytes(encode_model(Model(card, *weights)))
    return folder / f"{name}.safetensors"


@pytest.mark.parametrize("name", CARDS)
def test_onnx_of_each_architecture(tmp_path, name):
    result = onchip.export(stored(tmp_path, name), out=tmp_path / "m.onnx")
    assert result["largest_difference"] < 1e-4
    graph = onnx.load(result["path"]).graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    if name == "resnet18":
        assert sum(node.op_type == "Transpose" for node in graph.node) == 1


@pytest.mark.parametrize(
    ("name", "to"), [("classic", "keras"), ("modern", "h5"), ("resnet18", "h5")]
)
def test_keras_exports_come_back_as_they_left(keras, probabilities, tmp_path, capsys, name, to):
    path = stored(tmp_path, name)
    assert onchip.export(path, out=tmp_path / f"m.{to}")["largest_difference"] < 1e-4
    if name != "resnet18":
        before, after = load_model(path).model, load_model(tmp_path / f"m.{to}").model
        assert after.card.classes == CLASSES
        assert after.card.preprocess == dataclasses.replace(PHOTOS, mean=(0,), std=(1,))
        found, wanted = (probabilities(model, probes(PHOTOS.shape)) for model in (after, before))
        np.testing.assert_allclose(found, wanted, atol=1e-5)
        assert "Assuming" not in capsys.readouterr().err


@pytest.mark.parametrize("to", ["onnx", "keras", "h5"])
def test_the_printed_lines_agree_with_predict(keras, tmp_path, monkeypatch, capsys, to):
    monkeypatch.chdir(tmp_path)
    path, scope = stored(tmp_path, "sigmoid"), {}
    Image.fromarray(np.uint8(probes((24, 60, 3))[1])).save("image.jpg", "png")
    text = CliRunner().invoke(app, ["export", str(path), "--to", to]).stdout
    assert f"Wrote sigmoid.{to}" in text
    assert "largest difference" in text
    exec("if True:" + text.partition("To use it:")[2], scope)
    (wanted,) = onchip.predict(path, "image.jpg", device="cpu")["predictions"]
    assert capsys.readouterr().out.splitlines()[-1] == wanted["label"]
    last = scope["probabilities"][-1]
    assert max(last, 1 - last) == pytest.approx(wanted["confidence"], abs=0.01)
    with pytest.raises(onchip.InputError, match="exists already"):
        onchip.export(path, to=to)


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
    path.write_bytes(encode_model(Model(card, *from_flax(module, card, Compute()).init(0))))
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

    def logits(weights, x):
        return OPERATIONS[name](x).reshape(len(x), -1) / 10

    session = onnxruntime.InferenceSession(translate(logits, (), (4, 6, 3)).SerializeToString())
    x = np.random.default_rng(0).normal(size=(3, 4, 6, 3)).astype(np.float32)
    wanted = jax.jit(lambda x: jax.nn.softmax(logits((), x)))(x)
    for count in (1, 3):
        np.testing.assert_allclose(
            session.run(None, {"pixels": x[:count]})[0], wanted[:count], 1e-4
        )


@pytest.mark.parametrize(
    ("operation", "message"),
    [(lambda x: jnp.sort(x), "lax.sort"), (lambda x: x - x.mean(0), "over the batch")],
)
def test_what_does_not_translate_is_named(operation, message):
    from onchip.exporting.onnx.translate import translate

    with pytest.raises(onchip.InputError, match=message):
        translate(lambda _, x: operation(x).reshape(len(x), -1), (), (2, 2, 1))
