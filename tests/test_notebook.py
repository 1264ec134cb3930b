import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import stripes
from packaging.requirements import Requirement

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "tpu.ipynb"
SMALL = 'DEVICE, DATA, OPTIONS = "cpu", "few.npz", {"max_steps": 2, "batch_size": 16}'


@pytest.mark.long
def test_the_notebook_trains_reloads_and_plots_on_the_cpu(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    x, y = stripes(16, side=28)
    x_train, y_train = stripes(32, side=28, seed=1)
    np.savez(tmp_path / "few.npz", x_train=x_train, y_train=y_train, x_test=x, y_test=y)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    (settings,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    settings.source += f"\n{SMALL}"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()

    record = json.loads((tmp_path / "runs/fashion/run.json").read_text())
    assert (record["status"], record["recipe"], record["steps"]) == ("finished", "fashion-cnn", 2)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "passed" in printed and "of 16 right on the CPU" in printed
    assert "image/png" in outputs[-1]["data"]


RUNTIMES = {
    "Colab TPU": "jax=0.7.2 jaxlib=0.7.2 flax=0.11.2 libtpu=0.0.21.1 numpy=2.1.3",
    "Colab GPU": "jax=0.7.2 jaxlib=0.7.2 flax=0.11.2 jax-cuda12-plugin=0.7.2 numpy=2.1.3",
    "Kaggle TPU": "jax=0.10.2 jaxlib=0.10.2 flax=0.12.8 libtpu=0.0.17 numpy=2.1.3",
    "bare": "numpy=2.1.3",
}
"""Colab's are those of 2026-08-19. Kaggle's image pins a libtpu that is older than its JAX."""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the install cell on a runtime whose pip only records its arguments and upgrades JAX."""
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    (code,) = ("".join(c["source"]) for c in cells if c["metadata"].get("tags") == ["install"])
    monkeypatch.chdir(tmp_path)
    for name in ("jax", "PIL", "matplotlib"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    def run_cell(runtime, device="tpu", source=""):
        versions, commands = dict(pair.split("=") for pair in RUNTIMES[runtime].split()), []

        def pip(command, **options):
            commands.append(command[command.index("--quiet") + 1 :])
            versions["jax"] = "0.11.2"
            return SimpleNamespace(returncode=0)

        def distributions():
            return [SimpleNamespace(name=name, version=v) for name, v in versions.items()]

        with monkeypatch.context() as patch:
            patch.setattr(metadata, "distributions", distributions)
            patch.setattr(subprocess, "run", pip)
            exec(code, {"SOURCE": source, "DEVICE": device})
        return commands

    return run_cell


@pytest.mark.parametrize(
    ("runtime", "device", "extra"),
    [
        ("Colab TPU", "tpu", "tpu"),
        ("Colab TPU", "cpu", "tpu"),
        ("Colab GPU", "gpu", "cuda12"),
        ("Kaggle TPU", "tpu", "tpu"),
        ("bare", "gpu", "cuda12"),
    ],
)
def test_jax_and_its_plugin_are_upgraded_together(install, runtime, device, extra):
    (wheel := Path("onchip-1-py3-none-any.whl").resolve()).touch()
    assert install(runtime, device) == [[f"{wheel}[{extra}]", "numpy==2.1.3"]]
    project = tomllib.loads((NOTEBOOK.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    (jax,) = map(Requirement, project["optional-dependencies"][extra])
    assert jax.extras == {extra} and "0.7.2" not in jax.specifier and "0.11.2" in jax.specifier


def test_a_missing_wheel_and_an_imported_jax_are_named(install, monkeypatch):
    with pytest.raises(FileNotFoundError, match="Upload onchip's wheel"):
        install("Colab TPU")
    assert install("bare", "cpu", ".") == [[str(Path.cwd()), "numpy==2.1.3"]]
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Restart the session"):
        patch.setitem(sys.modules, "jax", SimpleNamespace())
        install("Colab TPU", source=".")
