import ast
import base64
import csv
import hashlib
import importlib.metadata
import io
import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
from helpers import stripes, written
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import onchip
from onchip.cloud import job, workers
from onchip.cloud.job import RemoteJob
from onchip.cloud.vm import archive


@pytest.mark.slow
@pytest.mark.parametrize("editable", [True, False])
def test_the_wheel_holds_this_onchip_with_its_requirements(tmp_path, monkeypatch, editable):
    if not editable:
        monkeypatch.setattr(
            workers, "PACKAGE", shutil.copytree(workers.PACKAGE, tmp_path / "lib/onchip")
        )
    name, content = workers.build_wheel()
    assert name == f"onchip-{onchip.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(io.BytesIO(content)) as wheel:
        names = wheel.namelist()
        info = f"onchip-{onchip.__version__}.dist-info/"
        packed = importlib.metadata.PathDistribution(zipfile.Path(wheel, info))
        assert packed.version == onchip.__version__
        assert any(re.fullmatch(r"jax\[tpu\]\S*; extra == .tpu.", line) for line in packed.requires)
        assert any(re.match("flax[<>]", line) for line in packed.requires)
        assert wheel.read("onchip/__init__.py") == Path(onchip.__file__).read_bytes()
        *rows, own = csv.reader(packed.read_text("RECORD").splitlines())
        assert [row[0] for row in (*rows, own)] == names
        assert "onchip/recipes/mnist-mlp.toml" in names
        for path, digest, _ in rows:
            stored = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
            assert stored == hashlib.sha256(wheel.read(path)).digest()


def test_the_agent_is_python_38():
    for path in (workers.PACKAGE / "cloud" / "vm").glob("*.py"):
        assert ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 8)).body


NAMES = st.text("ab é'$;", min_size=1, max_size=60).map(lambda text: f"x{text}x")


@given(st.dictionaries(NAMES, st.binary(max_size=600), max_size=4), st.integers(0, 10_000))
def test_an_archive_arrives_whole_or_not_at_all(files, position):
    with tempfile.TemporaryDirectory() as scratch:
        folder, sent = Path(scratch), Path(scratch, "sent.tar")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        checksum = archive.pack([(f"in/{name}", folder / name) for name in files], sent)
        names = archive.unpack(sent, checksum, folder / "good")
        assert {name[3:]: (folder / "good" / name).read_bytes() for name in names} == files

        damaged = bytearray(sent.read_bytes())
        damaged[position] ^= 1
        sent.write_bytes(damaged)
        with pytest.raises(archive.Damaged):
            archive.unpack(sent, checksum, folder / "bad")
        assert not (folder / "bad").exists()


@pytest.mark.parametrize("name", ["../beside", "{}/beside"])
def test_an_archive_writes_only_inside_its_folder(tmp_path, name):
    files = [(name.format(tmp_path), written(tmp_path / "file", "x"))]
    checksum = archive.pack(files, tmp_path / "sent.tar")
    with pytest.raises(archive.Damaged):
        archive.unpack(tmp_path / "sent.tar", checksum, tmp_path / "into")
    assert not (tmp_path / "beside").exists()


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (image, label) in enumerate(zip(*stripes(4, classes=2), strict=True)):
        Path(f"set/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"set/{label}/{number}.png")
    return sorted(Path("set").rglob("*.png"))


def sent(**options):
    files = RemoteJob.from_options(options).inputs().files
    return sorted(Path(os.path.relpath(path)) for path in files.values())


def test_only_the_data_are_sent(photos):
    written(Path("set/.env"), "private")
    assert sent(data="set") == photos
    assert sent(data="mnist", val=0.1, model="resnet18") == []


def test_a_table_takes_its_images_along(photos):
    rows = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in photos]
    table = written(Path("set/labels.csv"), "\n".join(["path,label", *rows]))
    assert sent(data=table) == [*photos, table]

    Path("packed").mkdir()
    shutil.make_archive("packed/train", "zip", "set", "0")
    rows = [f"{path.name},{label}" for path, label in zip(photos, "ab", strict=False)]
    table = written(Path("packed/labels.csv"), "\n".join(["path,label", *rows]))
    assert sent(data=table) == [table, Path("packed/train.zip")]


def test_the_files_of_a_keras_model_are_sent(photos):
    files = [written(Path(name), "x") for name in ("config.json", "names.txt", "weights.h5")]
    options = dict(zip(("model_config", "model_classes", "model"), files, strict=True))
    assert sent(data="mnist", **options) == files
    assert RemoteJob.from_options({"data": "mnist", **options}).extras == ("tpu", "keras")
    assert sent(data="mnist", model_config="fashion-cnn", model_classes="cat,dog") == []


def test_too_much_data_is_pointed_to_a_bucket(photos, monkeypatch):
    monkeypatch.setattr(job, "MAX_BYTES", 10)
    with pytest.raises(onchip.InputError, match="gs://"):
        sent(data="set")
    remote = RemoteJob.from_options({"data": "gs://bucket/set"})
    assert (remote.extras, remote.paths) == (("tpu", "dicom", "gs", "tables"), {})
