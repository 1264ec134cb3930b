import functools
import io
import os
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import onchip
from onchip.runs.model import encode_model, read_model

CAT, DOG, FOX = np.uint8(255 * np.eye(3))[:, None]


@pytest.fixture(scope="module")
def model(brightest):
    return onchip.load(brightest, device="cpu")


def labels(model, images):
    return [prediction["label"] for prediction in model.predict(images)]


def encoded(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def test_every_kind_of_image_gets_the_answer_of_predict(model, brightest, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 31, 3), np.uint8)
    (path := tmp_path / "a.png").write_bytes(encoded(pixels))
    (expected,) = onchip.predict(brightest, path, top=3, device="cpu")["predictions"]
    opaque = np.dstack([pixels, np.full((20, 31), 255, np.uint8)])
    with Image.open(path) as lazy:
        for image in (path.read_bytes(), lazy, pixels, opaque, np.asfortranarray(pixels)):
            assert model.predict(image, top=3) == [expected | {"path": None}]
    assert model.predict(path, top=3) == model.predict([str(path)], top=3) == [expected]
    assert (model.classes, expected["unknown"]) == (["cat", "dog", "fox"], None)


def test_lists_and_batches_keep_their_order_and_new_sizes_compile_nothing(model):
    frames = [np.kron((CAT, DOG, FOX)[n % 3], np.ones((n + 1, 5 + n), np.uint8)) for n in range(75)]
    assert labels(model, frames) == ["cat", "dog", "fox"] * 25
    compiled = dict(model.forward._programs)
    assert labels(model, frames[:-1]) + labels(model, frames[-1]) == ["cat", "dog", "fox"] * 25
    assert labels(model, np.stack([FOX, DOG])[..., None]) == ["fox", "dog"]
    assert (model.predict([]), model.forward._programs) == ([], compiled)


def test_a_pillow_image_is_turned_upright_like_its_file(model):
    (exif := Image.Exif())[0x0112] = 3
    content = encoded(CAT, exif=exif)
    assert labels(model, [content, Image.open(io.BytesIO(content))]) == ["fox", "fox"]


@pytest.mark.parametrize("mode", ["I;16", "I", "F", "RGBA", "CMYK"])
def test_an_image_in_memory_is_read_by_the_models_rules_like_its_file(model_file, tmp_path, mode):
    rules = {"decoding": 2, "value_range": (1000.0, 2000.0), "background": 0}
    loaded = onchip.load(path := model_file(decoding=rules), device="cpu")
    values = np.uint16([[1100, 1800, 1300]])
    image = Image.fromarray(values).convert(mode)
    if mode in ("RGBA", "CMYK"):
        image = Image.frombytes(mode, (3, 1), bytes(range(0, 240, 20)))
    image.save(file := tmp_path / "a.tif")
    (wanted,) = loaded.predict(file.read_bytes(), top=3)
    assert loaded.predict(image, top=3) == [wanted]
    (found,) = onchip.predict(path, image, top=3, device="cpu")["predictions"]
    assert found["top"] == wanted["top"]
    if mode == "F":
        assert loaded.predict(values, top=3) == [wanted]
        with pytest.raises(onchip.InputError, match="from 1000 to 2000"):
            loaded.predict(values / 65535)


def test_embed_gives_the_input_of_the_last_layer(model):
    features = model.embed([DOG, encoded(FOX)])
    assert (features.dtype, features.tolist()) == (np.float32, [[0, 1, 0], [0, 0, 1]])
    assert (model.embed(CAT).shape, model.embed([]).shape) == ((1, 3), (0, 3))


def test_an_image_unlike_the_reference_is_unknown_and_keeps_its_label(model_file, no_foxes):
    found = onchip.load(model_file(reference=no_foxes), device="cpu").predict([CAT, FOX])
    assert [(p["label"], p["unknown"]) for p in found] == [("cat", False), ("fox", True)]


def test_threads_get_their_own_answers(model):
    lists = [[(CAT, DOG, FOX)[n % 3]] * (1 + n % 9) for n in range(90)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda images: labels(model, images), lists))
    assert found == [[model.classes[n % 3]] * (1 + n % 9) for n in range(90)]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "the image: it is empty"),
        ([CAT, b"text"], r"images\[1\]: it is not an image"),
        ("absent.png", "absent.png: (No such file|File not found)"),
        ("a\0b", "null"),
        (".", "is a folder"),
        (None, "NoneType"),
        (CAT / 255, "float64, not uint8"),
        ([np.zeros((3, 8, 8), np.uint8)], "channels come first"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        (Image.new("RGB", (0, 0)), "no pixels"),
    ],
)
def test_what_is_no_image_is_named(model, image, message):
    with pytest.raises(onchip.InputError, match=message):
        model.predict(image)


def test_outputs_that_are_not_finite_are_refused(brightest, tmp_path):
    broken = read_model(brightest)
    broken.params["classifier.bias"] = np.full(3, np.nan, np.float32)
    (tmp_path / "nan.safetensors").write_bytes(b"".join(encode_model(broken)))
    with pytest.raises(onchip.InputError, match="not finite"):
        onchip.load(tmp_path / "nan.safetensors", device="cpu")


def test_a_model_is_not_pickled(model):
    with pytest.raises(onchip.InputError, match="in each process"):
        pickle.dumps(model)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_instead_of_hanging(model, brightest):
    with warnings.catch_warnings(action="ignore"):  # JAX and Python both warn of the fork.
        child = os.fork()
    if not child:
        signal.alarm(20)
        refused = 0
        try:
            for call in (model.predict, model.embed, functools.partial(onchip.predict, brightest)):
                with pytest.raises(onchip.InputError, match="spawn"):
                    call(CAT)
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert labels(model, CAT) == ["cat"]


def test_any_iterable_is_taken_even_if_it_reuses_one_array(brightest):
    def camera():
        frame = np.zeros((1, 3), np.uint8)
        for position in range(150):
            frame[:] = 255 * (np.arange(3) == position % 3)
            yield frame

    wanted = ["cat", "dog", "fox"] * 50
    assert [p["label"] for p in onchip.load(brightest, device="cpu").predict(camera())] == wanted
    found = onchip.predict(brightest, camera(), device="cpu")["predictions"]
    assert [p["label"] for p in found] == wanted


def test_paths_may_come_from_a_glob_or_an_array(brightest, folders):
    data, model = folders(cat="cd"), onchip.load(brightest, device="cpu")
    for make in (lambda: data.glob("*/*"), lambda: np.array(list(data.glob("*/*")))):
        assert sorted(p["label"] for p in model.predict(make())) == ["cat", "dog"]
        assert onchip.predict(brightest, make(), device="cpu")["count"] == 2


def test_predictions_have_all_probabilities_and_become_plain_columns(model_file, no_foxes):
    model = onchip.load(model_file(reference=no_foxes), device="cpu")
    found = model.predict(list(np.uint8(255 * np.eye(3))[::2, None]))
    assert found[0]["probabilities"] == pytest.approx({"cat": 0.8, "dog": 0.1, "fox": 0.1})
    columns = onchip.as_columns(found)
    assert columns["probability_fox"] == pytest.approx([0.1, 0.8])
    assert columns["distance"] == pytest.approx([0, 1], abs=1e-6)
    assert not any(isinstance(cell, list | dict) for column in columns.values() for cell in column)
