import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from onchip.runs import formats
from onchip.runs.folder import Checkpoint
from onchip.runs.writer import claim
from onchip.runtime.errors import InputError, NewerFormat
from onchip.storage import remote
from onchip.storage.bucket import Stored

HOLDER = """
import sys
from onchip.runtime.errors import NewerFormat
from onchip.runs.writer import claim
with claim(sys.argv[1], True) as run:
    run.write_record({})
    print("held", flush=True)
    sys.stdin.read()
"""


def row(step, split="train"):
    numbers = dict.fromkeys(["epoch", "loss", "accuracy", "seconds", "rate", "images_per_s"], 0.5)
    return {"split": split, "step": step} | numbers


def test_the_safetensors_library_reads_tensors_of_every_type_and_layout():
    grid = np.arange(15).reshape(3, 5)
    types = "bool", "int8", "uint8", "float16", "int32", "float32", "uint64", "float64"
    tensors = {name: grid.astype(name) for name in types}
    tensors |= {"transposed": grid.T, "scalar": np.float32(2), "empty": grid[:0], '"猫"': grid[::2]}
    found = safetensors.numpy.load(b"".join(formats.encode_tensors({}, tensors)))
    assert found.keys() == tensors.keys()
    for name, wanted in tensors.items():
        np.testing.assert_array_equal(found[name], wanted, strict=True)


def test_a_lock_keeps_others_out_and_dies_with_its_holder(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        with pytest.raises(InputError, match="Another process"), claim(tmp_path, True):
            pass
        holder.kill()
    with claim(tmp_path, True) as run:
        assert run.holds_run()


def test_a_folder_that_holds_a_run_is_untouched(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(InputError, match="already holds a run"), claim(tmp_path, False):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.parametrize("name", ["model.safetensors", "report.html"])
def test_someone_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(InputError, match="would overwrite"), claim(tmp_path, True):
        pass


def test_a_kill_before_the_first_record_leaves_a_folder_that_resume_accepts(tmp_path):
    with claim(tmp_path, True) as run:
        run.cut_metrics(0)
    (tmp_path / ".run.json.0123abcd.partial").write_text("{")
    with claim(tmp_path, True):
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_runs_are_numbered_and_unused_folders_vanish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claim(None, False) as first, claim(None, False) as second:
        second.write_record({})
    assert (first.path.name, second.path.name) == ("1", "2")
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["2"]


def test_two_checkpoints_are_kept_and_strangers_are_left(tmp_path):
    with claim(tmp_path, False) as run:
        (tmp_path / "checkpoints").mkdir()
        (copy := tmp_path / "checkpoints" / "step-0000000001 (copy).safetensors").touch()
        for step in (5, 10, 100, 7):  # The last after going back past damaged ones.
            run.write_checkpoint(Checkpoint(step, {}, {"w": np.zeros(2)}))
            assert run.newest_checkpoint().step == step
            assert len(run.checkpoints()) <= 2
    assert copy.exists()


def test_a_flipped_version_is_damage_and_a_real_one_is_not(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"".join(formats.encode_tensors({}, {})).replace(b": 3}", b": 7}"))
    with pytest.raises(InputError, match="checksum"):
        formats.read_tensors(path)
    path.write_bytes(b"".join(formats.encode_tensors({"format": 7}, {})))
    with pytest.raises(NewerFormat):
        formats.read_tensors(path)


def test_metrics_are_cut_to_before_the_checkpoints_evaluation(tmp_path, capsys):
    with claim(tmp_path, False) as run:
        run.append_metrics(row(1))
        run.append_metrics({"step": "two"})
        for later in (row(3), row(3, "val"), row(4)):
            run.append_metrics(later)
        run.cut_metrics(3)
        assert list(run.metrics()) == [row(1), row(3)]
    assert capsys.readouterr().err.count("left out line 2.") == 1


@pytest.mark.parametrize(
    ("out", "said"),
    [
        ("", "empty"),
        ("a" * 300, "Cannot write"),
        ("az://bucket/run", "not a gs:// or s3://"),
        ("s3://", "malformed"),
        ("gs://bucket/a/../b", "malformed"),
        ("s3://bucket/run", r"need s3fs(.|\n)*pip install s3fs"),
        ("gs://bucket/run", r"need gcsfs(.|\n)*pip install gcsfs"),
    ],
)
def test_a_bad_out_is_refused(out, said, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)  # So no driver can load, or reach anything.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said), claim(out, False):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../outside", "/outside", "a//b", "a/./b", "folder"])
def test_an_object_whose_name_is_no_path_is_refused(name, tmp_path):
    class Listed:
        address = "s3://bucket"

    objects = dict.fromkeys([name, "folder/file"], Stored(1, "1"))
    with pytest.raises(InputError, match="cannot be a file"):
        remote.refresh(Listed, objects, tmp_path / "copy")
    assert not list(tmp_path.iterdir())
