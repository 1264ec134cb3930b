"""Results that a notebook shows as a page."""

import html
from pathlib import Path
from typing import Any

from onchip.runs.folder import RunFolder
from onchip.runs.record import RunRecord

REPORT = "report.html"


class WithPage(dict[str, Any]):
    """A command's result, which a notebook shows as the page in `file`."""

    def __init__(self, result: dict[str, Any], file: Path) -> None:
        super().__init__(result)
        self._file = file.absolute()

    def _repr_html_(self) -> str | None:
        try:
            page = html.escape(self._file.read_text("utf-8"))
        except OSError:
            return None  # The notebook then shows the dict.
        # In a frame, because the page's styles would otherwise restyle the notebook.
        style = "width:100%;height:720px;border:0;resize:vertical"
        return f'<iframe sandbox="" title="onchip report" style="{style}" srcdoc="{page}"></iframe>'


def with_report(run: RunFolder, record: RunRecord) -> WithPage:
    return WithPage(run.as_result(record), run.path / REPORT)
