"""What every command shares: its common options, and how results and errors reach the user."""

import contextlib
import errno
import json
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from onchip.core.shutdown import reported_by
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.notes import printable, say

Result = Mapping[Any, Any]
BAD_PATH = (errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A path to data, or sample, mnist, fashion-mnist or cifar10.",
        show_default=False,
    ),
]
RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run folder, a model file or a pretrained model's name.",
        show_default=False,
    ),
]
DeviceOption = Annotated[
    Literal["auto", "cpu", "gpu", "tpu"],
    typer.Option(help="Where to compute. Never falls back to another device."),
]
DevicesOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Use N devices on each host, not all.", show_default=False),
]
PrecisionOption = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    typer.Option(help="The number format of the arithmetic. Weights stay float32."),
]
ClassesOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Names for numbered classes, one a line.", show_default=False
    ),
]
TaskOption = Annotated[
    Literal["single", "multi", "number", "anomaly"] | None,
    typer.Option(
        help="One label an image, several, a number, or good and not. Default: by the data.",
        show_default=False,
    ),
]
GroupByOption = Annotated[
    str | None,
    typer.Option(
        metavar="folder|COLUMN|none",
        help="More groups to keep on one side of the split, or none at all.",
        show_default=False,
    ),
]
LabelOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN",
        help="The labels' column, folder[:N], filename[:N] or none.",
        show_default=False,
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Of tables and lists, such as cp1251. Default: Unicode.",
        show_default=False,
    ),
]
BandsOption = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B", help="Which bands of a TIFF to show, counted from 1.", show_default=False
    ),
]
CacheOption = Annotated[
    str | None,
    typer.Option(metavar="DIR|off", help="Where decoded images are kept.", show_default=False),
]
SplitOption = Annotated[
    Literal["train", "val", "test"] | None,
    typer.Option(help="Which images. Default: test, else val, else all.", show_default=False),
]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="Refuse unreadable files instead of leaving them out.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
DebugOption = Annotated[bool, typer.Option("--debug", help="Show a traceback on errors.")]


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def fraction_or_path(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def run_command(
    call: Callable[[], Result],
    show: Callable[[Result], None],
    *,
    as_json: bool,
    debug: bool,
    show_json: Callable[[Result], None] | None = None,
) -> Result:
    """Make a library call and print its result, or its error and exit with that error's status."""
    diversion = _divert_stdout()

    def report(error: OnchipError) -> None:
        diversion.close()
        if error.result and not as_json:
            show(error.result)
        say(f"{error.heading}: {error}")
        if as_json:
            print_json({**(error.result or {}), "error": {"cause": error.cause, "fix": error.fix}})

    try:
        with diversion, reported_by(report):
            result = call()
    except (Exception, KeyboardInterrupt) as failure:
        if debug:
            traceback.print_exc()
        report(error := _explained(failure))
        raise typer.Exit(error.exit_status) from None
    ((show_json or print_json) if as_json else show)(result)
    return result


def _divert_stdout() -> contextlib.ExitStack:
    """Whatever a library prints on the way, from Python or C, must not mix with the result."""
    undo = contextlib.ExitStack()
    undo.enter_context(contextlib.redirect_stdout(sys.stderr))
    with contextlib.suppress(OSError):  # The stream is closed.
        kept = os.dup(1)
        undo.callback(os.close, kept)
        undo.callback(os.dup2, kept, 1)
        os.dup2(2, 1)
    return undo


def _explained(failure: BaseException) -> OnchipError:
    if isinstance(failure, OnchipError):
        return failure
    if isinstance(failure, KeyboardInterrupt):
        return OnchipError("Stopped by Ctrl-C.")
    if isinstance(failure, OSError) and failure.strerror:
        where = f": {failure.filename!s:.500}" if failure.filename else ""
        if failure.errno in BAD_PATH:
            return InputError(f"{failure.strerror}{where}", "Give another path.")
        return OnchipError(f"{failure.strerror}{where}")
    summary = "\n".join(str(failure).splitlines()[:5])
    return OnchipError(f"{type(failure).__name__}: {summary}", "Add --debug for the traceback.")


def print_json(result: Result) -> None:
    print(json.dumps(result, indent=2, allow_nan=False), flush=True)


def echo(text: str = "") -> None:
    """Print a line of the result. It may hold users' text, which stays text."""
    print(printable(text))


def echo_row(heading: str, text: str, indent: int = 14) -> None:
    """A heading, and beside it a text that is wrapped at 100 columns."""
    lines = textwrap.wrap(text, 100 - indent, break_long_words=False, break_on_hyphens=False)
    echo(heading.ljust(indent) + ("\n" + " " * indent).join(lines))


def echo_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print aligned columns, the first `left` of them to the left and the others to the right."""
    from rich.cells import cell_len

    lines = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            c + g if i < left else g + c for i, (c, g) in enumerate(zip(line, gaps, strict=True))
        ]
        print("  ".join(cells).rstrip())


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"For a Keras file: {text}", show_default=False)


PixelsOption = Annotated[
    str | None, _option("SCALE", "its input: 0..1, 0..255, -1..1, imagenet, caffe or MEAN/STD.")
]
ModelClassesOption = Annotated[
    str | None, _option("FILE|A,B", "the class of each output, in order.")
]
ModelConfigOption = Annotated[
    str | None, _option("JSON|RECIPE", "the layers, if it holds weights alone.")
]


HostOption = Annotated[
    str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines connect.")
]
PortOption = Annotated[int, typer.Option(metavar="N", help="0 takes any that is free.")]
AllowHostOption = Annotated[
    list[str] | None, option("NAME", "Also answer to this host name. Can be repeated.")
]
BackboneOption = Annotated[
    str | None, option("NAME", "Pretrained weights for the features. Default: as in train.")
]
ImageSizeOption = Annotated[int | None, option("N", "The side of the model's input.")]
PriceOption = Annotated[
    float | None,
    typer.Option(metavar="USD", help="What this machine costs an hour.", show_default=False),
]
InstanceOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Take the price of g4dn.xlarge, v5e-8, etc.", show_default=False
    ),
]
SpotOption = Annotated[bool, typer.Option("--spot", help="Take the instance's spot price.")]
