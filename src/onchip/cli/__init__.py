"""The `onchip` command: parse, call the library, print."""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from typing import Annotated

import typer

import onchip
from onchip.cli import (
    bench,
    cache,
    check,
    doctor,
    export,
    inference,
    label,
    plan,
    report,
    review,
    serve,
    tpu,
    train,
)
from onchip.core.allocator import keep_large_blocks
from onchip.core.shutdown import exit_now
from onchip.runtime.errors import Interrupted, OnchipError
from onchip.runtime.notes import say

app = typer.Typer(
    help="Train image classifiers on a CPU, GPU or TPU, and prove which one did the work.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    train.train,
    inference.eval,
    inference.predict,
    serve.serve,
    check.check,
    label.label,
    review.review,
    label.similar,
    doctor.doctor,
    plan.plan,
    bench.bench,
    bench.compare,
    report.report,
    report.board,
    export.export,
    train.recipe,
    cache.cache,
):
    app.command()(command)
app.add_typer(tpu.tpu, name="tpu")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onchip {onchip.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    keep_large_blocks()
    # Importing and tracing make many objects and little garbage, and none need collecting at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A legacy code page lacks most letters.
    try:
        try:
            app(prog_name="onchip")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:  # Commands report their own errors, so this one is from printing.
        with contextlib.suppress(OSError):
            say(f"Error: Cannot write to the standard output: {error.strerror}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more when it exits.
        sys.exit(OnchipError.exit_status)
    except SystemExit as ending:
        compiling = any(t.name.startswith("onchip-compile") for t in threading.enumerate())
        if ending.code == Interrupted.exit_status and compiling:
            # Python would wait minutes for the compiler to finish.
            exit_now(Interrupted.exit_status)
        raise
