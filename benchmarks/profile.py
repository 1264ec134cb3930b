"""Where onchip's step spends its time on a CPU, by kind of operation and by single operation."""

import argparse
import collections
import re
import tempfile
import time
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.report import Report
from onchip.core.allocator import keep_large_blocks

DEVICES = ("cpu",)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)
_CONTAINERS = ("call", "while", "conditional")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        choices=[
            name for name, case in CASES.items() if case.training or case.architecture != "vit"
        ],
    )
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--top", type=int, default=15, help="single operations to list")


def run(options: argparse.Namespace, report: Report) -> None:
    keep_large_blocks()
    import jax

    from benchmarks.frameworks.with_onchip import prepare

    case = CASES[options.model]
    batch = options.batch_size or case.batch.get("cpu", 8)
    runner = prepare(case, "", "cpu", batch)
    runner.advance(options.steps)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            before = time.perf_counter()
            steps = runner.advance(options.steps) / batch
            whole = (time.perf_counter() - before) * 1e3 / steps
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spent: collections.Counter[str] = collections.Counter()
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        spent[event.name] += event.duration_ns / 1e6 / steps
    operations = sorted(
        (spent[name], _kind(code, rest), re.sub(r"\{.*?\}", "", shape), name)
        for name, shape, code, rest in _INSTRUCTION.findall(runner.program())
        if name in spent and code not in _CONTAINERS
    )
    kinds: collections.Counter[str] = collections.Counter()
    for milliseconds, kind, *_ in operations:
        kinds[kind] += milliseconds
    for kind, milliseconds in kinds.most_common(options.top):
        cells = {"kind": kind, "share": f"{milliseconds / kinds.total():.1%}"}
        report.add(f"{options.model} by kind of operation", cells, {"ms": milliseconds})
    for milliseconds, kind, shape, name in operations[::-1][: options.top]:
        cells = {"operation": name, "kind": kind, "result": shape, "ms": f"{milliseconds:.2f}"}
        report.add("The longest operations", cells, {"ms": milliseconds})
    report.note(
        f"A step took {whole:,.1f} ms. Its operations overlap, and sum to {kinds.total():,.1f}."
    )


def _kind(code: str, rest: str) -> str:
    """A fusion is named by the JAX operation that gives its result."""
    source = re.search(r'op_name="[^"]*?(\w+)\)*"', rest)
    return source[1] if source else code
