"""`python -m benchmarks SUITE`: Markdown on standard output, progress on standard error."""

import argparse
import importlib
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report

SUITES = (
    "steps",
    "startup",
    "accuracy",
    "photos",
    "domains",
    "labelling",
    "anomalies",
    "decisions",
    "agreement",
    "serving",
    "mobile",
    "profile",
)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = parser.add_subparsers(dest="suite", required=True)
    for name in SUITES:
        module = importlib.import_module(f"benchmarks.{name}")
        suite = suites.add_parser(name, help=module.__doc__, description=module.__doc__)
        suite.add_argument("--device", choices=module.DEVICES, default="cpu")
        suite.add_argument("--out", type=Path, metavar="FILE.json", help="rewritten after each row")
        module.add_arguments(suite)
    suites.add_parser("loading", help="The data loader: speed, memory and time to index.")
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["loading"]:
        # It has its own options and output, and its workers need it as their main module.
        return subprocess.call([sys.executable, "-m", "benchmarks.loading", *arguments[1:]])
    options = parser.parse_args(arguments)
    report = Report(options)
    try:
        importlib.import_module(f"benchmarks.{options.suite}").run(options, report)
    finally:
        print(report.markdown())
    return int(report.failed)


if __name__ == "__main__":
    # Leave by an exception, so that the frameworks' processes are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
