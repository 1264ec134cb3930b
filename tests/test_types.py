"""The types of the results describe the real ones, and let a type checker find mistakes."""

import shutil
import subprocess
import sys
import typing

import msgspec
import pytest
from helpers import written
from stored import surface

import onchip
from onchip import results

pytestmark = pytest.mark.slow


def unnamed_keys(value, kind, path=""):
    """The keys in `value` that its type does not have."""
    if typing.is_typeddict(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        yield from (f"{path}.{key}" for key in value if key not in hints)
        for key in value.keys() & hints.keys():
            yield from unnamed_keys(value[key], hints[key], f"{path}.{key}")
    elif typing.get_origin(kind) is list and isinstance(value, list):
        for item in value:
            yield from unnamed_keys(item, typing.get_args(kind)[0], f"{path}[]")
    elif type(None) in typing.get_args(kind):
        yield from unnamed_keys(value, typing.get_args(kind)[0], path)


@pytest.mark.parametrize("name", [name for name in surface.COMMANDS if " " not in name])
def test_a_result_has_the_keys_and_values_of_its_type(name, tmp_path, monkeypatch):
    if reason := surface.unavailable(name):
        pytest.skip(reason)
    monkeypatch.chdir(shutil.copytree(surface.STORED, tmp_path / "copy"))
    kind, (_, printed) = getattr(results, f"{name.title()}Result"), surface.result(name)
    assert typing.get_type_hints(getattr(onchip, name))["return"] is kind
    msgspec.convert(printed, kind)
    # A recipe has further keys.
    unnamed = [key for key in unnamed_keys(printed, kind) if ".settings." not in key]
    assert not unnamed, " ".join(unnamed)


@pytest.mark.long
def test_mypy_finds_misspelt_keys_and_names(tmp_path):
    pytest.importorskip("mypy")
    program = """\
import onchip
model: onchip.Predictor = onchip.load("run")
share: float = model.predict("a.jpg")[0]["probabilities"]["cat"]
accuracy: float = onchip.train("photos")["result"]["accuracy"]
url: str = onchip.serve("run")["url"]
model.predict("a.jpg")[0]["lable"]
onchip.predict("run", "a.jpg")["predictions"][0]["lable"]
onchip.eval("run", "photos")["acuracy"]
onchip.lod("run")
"""
    # Other packages are left out, since checking them takes minutes.
    settings = "[mypy]\nfollow_imports = skip\n[mypy-onchip.*]\nfollow_imports = silent\n"
    written(
        tmp_path / "mypy.ini",
        settings + "[mypy-numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n",
    )
    command = [sys.executable, "-m", "mypy", written(tmp_path / "program.py", program).name]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = [int(line.split(":")[1]) for line in printed.splitlines() if ": error:" in line]
    assert lines == [6, 7, 8, 9], printed
