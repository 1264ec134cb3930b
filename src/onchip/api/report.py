"""`onchip.report`."""

import os
from pathlib import Path
from typing import Any

import jinja2

from onchip.core.errors import InputError
from onchip.core.files import write_whole
from onchip.reporting.notebook import REPORT, WithPage
from onchip.reporting.page import report_page
from onchip.runs.folder import RECORD, RunFolder, local_run
from onchip.storage.bucket import is_address

DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    jinja2.UndefinedError,
)


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Write a run's page to `out`, or to its `report.html`. A notebook shows the result inline.

    The run may be unfinished or still training, and its data may be gone. The page of a run in a
    bucket goes to the working directory.
    """
    if is_address(run) and out is None:
        out = f"{os.fspath(run).rstrip('/').rpartition('/')[2]}-{REPORT}"
    if is_address(out):
        raise InputError("This command does not write to a bucket.", "Give --out a local file.")
    folder = _run_folder(local_run(run))
    record = folder.record()
    path = folder.path / REPORT if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page.", "End --out in .html.")
    try:
        page = report_page(folder, record)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"The files in {folder.path} are damaged, or are not of one run ({error!r:.100}).",
            "Restore the folder from a copy.",
        ) from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Give --out a file that you can write."
        ) from None
    return WithPage({"report": str(path), "status": record["status"]}, path)


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path.parent if path.is_file() else path)
    if folder.holds_run():
        return folder
    inside = sorted(found.parent for found in path.glob(f"*/{RECORD}"))
    raise InputError(
        f"{path} {'holds no run' if path.exists() else 'does not exist'}.",
        f"Did you mean {inside[-1]}?" if inside else "Give a folder that `onchip train` wrote.",
    )
