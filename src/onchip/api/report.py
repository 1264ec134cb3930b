"""`onchip.report`."""

import os
from pathlib import Path
from typing import cast

import jinja2

from onchip.core.files import write_whole
from onchip.reporting.notebook import REPORT, WithPage
from onchip.reporting.page import report_page
from onchip.results import ReportResult
from onchip.runs.folder import RECORD, RunFolder, local_run
from onchip.runtime.errors import InputError
from onchip.storage.bucket import is_address

DAMAGED_FILE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    jinja2.UndefinedError,
)


def report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> ReportResult:
    """Write a run's report as one HTML file.

    Args:
        run: A run's folder or bucket address. It may be unfinished, and its data may be gone.
        out: The file. By default the run's `report.html`, or for a run in a bucket,
            `NAME-report.html` in the working directory.

    Returns:
        The path as `report`, and the run's `status`. A notebook shows it as the page.
    """
    if is_address(run) and out is None:
        out = f"{os.fspath(run).rstrip('/').rpartition('/')[2]}-{REPORT}"
    if is_address(out):
        raise InputError("This command does not write to a bucket.", "Give --out a local file.")
    folder = _run_folder(local_run(run))
    record = folder.record()
    path = folder.path / REPORT if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is not the name of an HTML file.", "End --out in .html.")
    try:
        page = report_page(folder, record)
    except InputError:
        raise
    except DAMAGED_FILE_ERRORS as error:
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
    return cast(ReportResult, WithPage({"report": str(path), "status": record["status"]}, path))


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path.parent if path.is_file() else path)
    if folder.holds_run():
        return folder
    inside = sorted(found.parent for found in path.glob(f"*/{RECORD}"))
    raise InputError(
        f"{path} {'holds no run' if path.exists() else 'does not exist'}.",
        f"Did you mean {inside[-1]}?" if inside else "Give a folder that `onchip train` wrote.",
    )
