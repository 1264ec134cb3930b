"""Every command, with missing, wrong and odd arguments."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import onchip
from onchip.cli import app

pytestmark = pytest.mark.slow

NEED_ARGUMENTS = [
    "train",
    "eval",
    "predict",
    "check",
    "plan",
    "compare",
    "report",
    "board",
    "export",
    "review",
    "serve",
]
COMMANDS = [*NEED_ARGUMENTS, "label", "similar", "doctor", "bench", "recipe", "tpu", "cache"]
WITH_A_PATH = [
    "train {} --device cpu",
    "train sample --device cpu --recipe {}",
    "train sample --device cpu --val {}",
    "train sample --device cpu --classes {}",
    "train sample --device cpu --model {}",
    "eval {} sample --device cpu",
    "predict {} sample --device cpu",
    "check {}",
    "recipe {}",
    "compare {} {}",
    "report {}",
    "board {}",
    "export {} --to onnx",
    "bench --recipe {}",
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(words), prog_name="onchip")


def test_each_command_is_a_library_call_of_the_same_name(run):
    listed = [line.split()[0] for line in run("--help").stdout.split("Commands:\n")[1].splitlines()]
    assert sorted(listed) == sorted(COMMANDS)
    assert [n for n in onchip.__all__ if n.islower()] == sorted([*COMMANDS, "as_columns", "load"])
    assert all(callable(getattr(onchip, name)) for name in COMMANDS)
    assert run("--version").stdout == f"onchip {onchip.__version__}\n"


def test_help_loads_nothing_heavy():
    code = "import sys, onchip.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert {"onchip", "jax", "numpy", "PIL", "jinja2"} & set(loaded.split()) == {"onchip"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_unknown_options(run, command):
    assert run(command, "--help").stdout.startswith(f"Usage: onchip {command}")
    assert run(command, "--no-such-option").exit_code == 2


@pytest.mark.parametrize("command", NEED_ARGUMENTS)
def test_a_missing_argument_is_named(run, command):
    done = run(command)
    assert (done.exit_code, done.stdout) == (2, "") and "Missing" in done.stderr


@pytest.mark.parametrize("line", WITH_A_PATH)
@pytest.mark.parametrize(
    "odd",
    ["./nowhere", "", "empty", "junk.bin", "x" * 5000, "./a\x1b[2Jb\udcff"],
    ids=lambda text: ascii(text[:12]),
)
def test_an_unusable_path_gets_a_short_error_in_words_and_in_json(run, tmp_path, line, odd):
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk.bin").write_bytes(bytes(range(256)))
    done = run(*(odd if word == "{}" else word for word in line.split()), "--json")
    assert done.exit_code == 2, done.stderr[:500]
    assert json.loads(done.stdout)["error"]["cause"]
    assert "Error: " in done.stderr and "\x1b" not in done.stderr
    assert len(done.stderr.splitlines()) <= 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "junk.bin"]


@pytest.mark.parametrize(
    "line",
    [
        "train sample --epochs inf",
        "train sample --lr nan",
        "train sample --val nan",
        "train sample --max-steps 0",
        "train sample --devices 0",
        "train sample --accumulate 0",
        "train sample --checkpoint-every nan",
        "train sample --price -1",
        "train sample --spot",
        "train sample --resume",
        "train sample --hosts 2",
        "train sample --device cpu --batch-size 99999999999999999999",
        "predict a b --limit 0",
        "doctor --timeout 0",
        "plan sample --target v9-8",
        "bench --budget -1",
        "bench --batch-size a,b",
        "bench sample --target-accuracy 200",
        "board . --port 70000",
        "export a",
    ],
)
def test_an_odd_value_is_refused_as_bad_input(run, tmp_path, line):
    done = run(*line.split())
    assert (done.exit_code, done.stdout) == (2, ""), done.stderr
    assert "Error: " in done.stderr and list(tmp_path.iterdir()) == []
