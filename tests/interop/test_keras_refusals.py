"""Files that hold code, reach outside themselves or are damaged are refused, without Keras."""

import copy
import json
import zipfile

import numpy as np
import pytest
from helpers import written
from hypothesis import given
from hypothesis import strategies as st

from onchip import InputError
from onchip.models.keras import files, layers
from onchip.models.keras.graph import from_options
from onchip.models.keras.parse import parse
from onchip.models.loading import load_model

h5py = pytest.importorskip("h5py")


@pytest.fixture(autouse=True)
def keras_sees_nothing(monkeypatch):
    monkeypatch.setattr(layers, "load_keras", lambda: pytest.fail("Keras was reached"))


def layer(kind="Dense", outer=None, **config):
    return {"class_name": kind, "config": {"name": "a", "units": 2} | config} | (outer or {})


def sequential(*entries):
    start = {"class_name": "InputLayer", "config": {"name": "in", "batch_shape": [None, 4]}}
    return {"class_name": "Sequential", "config": {"layers": [start, *entries]}}


def function(module, name):
    return {"module": module, "class_name": "function", "config": name}


def h5_file(path, config=None):
    file = h5py.File(path, "w")
    file.attrs["model_config"] = json.dumps(config or sequential(layer()))
    file.create_group("model_weights").attrs["layer_names"] = []
    return file


def keras_file(path, config, weights=b""):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", "{}")
        archive.writestr("model.weights.h5", weights)
    return path


CODE = {
    "Lambda layer": layer("Lambda", function=["AAAA", None, None]),
    "TFOpLambda layer": layer("TFOpLambda", function="math.add"),
    "lambda layer": layer(activation={"class_name": "__lambda__", "config": {"value": []}}),
    "'TorchModuleWrapper'": layer("TorchModuleWrapper"),
    "'TFSMLayer'": layer("TFSMLayer"),
    "'StringLookup'": layer("StringLookup", vocabulary="words.txt"),
    "'Dense' of mine": layer(outer={"module": "mine"}),
    "'Dense' of keras_like": layer(outer={"module": "keras_like.layers"}),
    "'Custom>Dense'": layer(outer={"module": "keras.layers", "registered_name": "Custom>Dense"}),
    "'relu' of mine": layer(activation=function("mine", "relu")),
    "activation 'get_file'": layer(activation=function("keras.utils", "get_file")),
    "activation 'mine'": layer(activation="mine"),
    "initializer 'mine'": layer(kernel_initializer="mine"),
    "regularizer 'Mine'": layer(bias_regularizer={"class_name": "Mine", "config": {}}),
    "object 'function'": layer(units=[function("keras", "f")]),
    "object 'Model'": layer(bias_initializer=layer("Constant", value=layer("Model"))),
}


@pytest.mark.parametrize("named", CODE)
@pytest.mark.parametrize("suffix", ["h5", "keras", "json"])
def test_code_is_refused_by_name_even_in_a_nested_model(tmp_path, named, suffix):
    config, path = sequential(sequential(CODE[named]), layer()), tmp_path / f"m.{suffix}"
    h5_file(plain := tmp_path / "plain.h5", config).close()
    if suffix == "keras":
        keras_file(path, config, plain.read_bytes())
    else:
        path.write_bytes(plain.read_bytes() if suffix == "h5" else json.dumps(config).encode())
    with pytest.raises(InputError, match=named):
        load_model(path)


@pytest.mark.parametrize("named", ["Lambda layer", "activation 'mine'", "object 'function'"])
def test_a_model_card_is_checked_too(named):
    options = parse(sequential(layer()), "m").graph.options()
    options["layers"]["a"] = {"kind": CODE[named]["class_name"], "config": CODE[named]["config"]}
    with pytest.raises(InputError, match="not among the parts"):
        from_options(options, 2)


def virtual(file, other):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource(other, "x", (2,))
    file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda f, other: f.update(x=h5py.SoftLink("/model_weights")), "x is a link"),
        (lambda f, other: f.update({"a/x": h5py.ExternalLink(other, "/")}), "a/x is a link"),
        (
            lambda f, other: f.create_dataset("x", (2,), "f4", external=[(other, 0, 8)]),
            "another file",
        ),
        (virtual, "another file"),
        (lambda f, _: f.create_dataset("x", (1 << 40,), "f4", chunks=(1024,)), "would unpack"),
        (
            lambda f, _: f.create_dataset(
                "x", (2,), "f4", compression=32015, allow_unknown_filter=True
            ),
            "plugin",
        ),
        (lambda f, _: f.create_dataset("x", data=["text"]), "plain numbers"),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_hdf5_that_reaches_outside_is_refused(tmp_path, add, message, zipped):
    with h5_file(path := tmp_path / "m.h5") as file:
        add(file, str(written(tmp_path / "other", "12345678")))
    path = keras_file(tmp_path / "m.keras", sequential(), path.read_bytes()) if zipped else path
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_a_zip_bomb_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL", 1000)
    with pytest.raises(InputError, match="would unpack to 1,000,"):
        load_model(keras_file(tmp_path / "m.keras", sequential(), bytes(1_000_000)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "neither HDF5 nor zip"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"PK\3\4 cut short", "damaged"),
        (files.HDF5 + b" cut short", "damaged"),
    ],
)
def test_damaged_files(tmp_path, content, message):
    (tmp_path / "m.h5").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m.h5")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "m.json").write_text(json.dumps(sequential(layer())), encoding)
    assert files.read(tmp_path / "m.json").config == sequential(layer())


def test_other_files_that_keras_users_have(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(InputError, match="SavedModel"):
        load_model(tmp_path)
    with h5_file(tmp_path / "m.h5") as file:
        file["model_weights"].attrs["layer_names"] = ["a"]
        file.create_group("model_weights/a").attrs["weight_names"] = ["w"]
        file["model_weights/a/w"] = np.float32([1, np.nan])
    with pytest.raises(InputError, match="not finite"):
        load_model(tmp_path / "m.h5")
    old = sequential(layer(activation="hard_sigmoid")) | {"keras_version": "2.2.4"}
    with pytest.raises(InputError, match="slope"):
        load_model(written(tmp_path / "m.json", json.dumps(old)))


FUNCTIONAL = {
    "class_name": "Model",
    "config": {
        "layers": [
            layer("InputLayer", {"name": "in", "inbound_nodes": []}, batch_input_shape=[None, 4]),
            sequential(layer()) | {"name": "a", "inbound_nodes": [[["in", 0, 0, {}]]]},
            layer("Add", {"name": "b", "inbound_nodes": [[["in", 0, 0, {}], ["a", 1, 0, {}]]]}),
        ],
        "input_layers": [["in", 0, 0]],
        "output_layers": [["b", 0, 0]],
    },
}
JUNK = st.recursive(
    st.none() | st.integers(-1, 2) | st.floats() | st.sampled_from(["", "a", "b", "in", "Add"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["class_name", "config", "args", "kwargs"]), inner)
    ),
    max_leaves=5,
)


@given(st.data())
def test_a_changed_config_is_refused_or_gives_a_sound_graph(data):
    place = config = copy.deepcopy(FUNCTIONAL)
    while True:
        key = data.draw(
            st.sampled_from(list(place if isinstance(place, dict) else range(len(place))))
        )
        if not (
            isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 5))
        ):
            break
        place = place[key]
    place[key] = data.draw(JUNK)
    try:
        graph = parse(config, "m").graph
    except InputError:
        return
    assert from_options(graph.options(), 2) == graph
