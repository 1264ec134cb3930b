"""JAX's private modules are used in one file, and a change to them costs only a feature."""

import importlib
import re
from pathlib import Path

import pytest

import onchip
from onchip import _jax_compat as compat


class Store:
    get = put = None


def test_no_other_file_uses_jaxs_private_modules():
    root = Path(__file__).parents[1]
    private = re.compile(r"\b(jax|jaxlib|flax|optax)(\.\w+)*\._[a-z]|from jax(lib)? import .*\b_")
    paths = (
        path for top in ("src", "scripts", "benchmarks") for path in root.glob(f"{top}/**/*.py")
    )
    assert [p.name for p in paths if private.search(p.read_text("utf-8"))] == ["_jax_compat.py"]


@pytest.mark.parametrize(
    ("attribute", "use", "switched_off"),
    [
        ("xla_bridge.backends_are_initialized", compat.jax_is_live, False),
        ("xla_bridge._plugins_registered", lambda: compat.set_plugins_loaded(True), True),
        (
            "compilation_cache.get_file_cache",
            lambda: compat.replace_compile_cache("-", Store),
            False,
        ),
        ("clusters.SlurmCluster", lambda: compat.detect_cluster(["SlurmCluster"], 1), None),
    ],
)
def test_a_feature_is_switched_off_with_one_note(monkeypatch, capsys, attribute, use, switched_off):
    module, name = f"jax._src.{attribute}".rsplit(".", 1)
    module = importlib.import_module(module)
    monkeypatch.setattr(module, name, getattr(module, name))  # Restored after the test.
    compat._switched_off.cache_clear()
    use()
    assert capsys.readouterr().err == ""
    delattr(module, name)
    assert use() is use() is switched_off
    assert capsys.readouterr().err.count("has changed internally") == 1


def test_several_hosts_are_refused_without_the_key_value_store(monkeypatch):
    assert compat.distributed_state() == (None, 0, 1)
    monkeypatch.delattr("jax._src.distributed.global_state")
    with pytest.raises(onchip.HardwareError, match="--hosts 1"):
        compat.distributed_state()
