"""The converter's own environment: each way in which it fails names the cause and the fix."""

import os
import venv

import pytest

import onchip
from onchip.exporting import litert_converter
from onchip.exporting.litert_converter import VARIABLE

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.name != "posix", reason="needs a system that the converter exists for")
def test_a_named_python_that_is_missing_or_lacks_the_converter(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "bin" / "python"))
    with pytest.raises(onchip.InputError, match=f"{VARIABLE} is .*, which fails"):
        litert_converter.find_python()
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(onchip.InputError, match="No module named 'litert_converter'"):
        litert_converter.find_python()


def test_a_failed_installation_is_explained_and_not_taken_for_complete(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("ONCHIP_CACHE", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(litert_converter, "REQUIREMENT", "litert-converter==0.0.0")
    for _ in range(2):
        with pytest.raises(onchip.InputError, match="No matching distribution") as refusal:
            litert_converter.find_python()
        assert VARIABLE in refusal.value.fix
    assert [kind["kind"] for kind in onchip.cache()["kinds"]] == ["converters"]


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONCHIP_CACHE", str(tmp_path / "file"))
    with pytest.raises(onchip.InputError, match=r"Cannot install .* in .*environment: "):
        litert_converter.find_python()


def test_the_converters_own_complaint_is_passed_on(litert):
    with pytest.raises(
        onchip.InputError, match=r"cannot convert this model: .*nonsense"
    ) as refusal:
        litert_converter.to_flatbuffer("nonsense", "serving_default", "pixels", ["probabilities"])
    assert "--to onnx" in refusal.value.fix
