"""`onchip review`."""

from typing import Annotated, Any

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_row, echo_table, option

PRINTED_SUSPECTS = 10


def review(
    data: common.DataArgument,
    out: Annotated[str | None, option("FILE.html", "The page. Default: review.html.")] = None,
    task: common.TaskOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    fixes: Annotated[
        str | None, option("FILE", "Apply the choices saved so far, and list the rest.")
    ] = None,
    group_by: common.GroupByOption = None,
    classes: common.ClassesOption = None,
    model: common.BackboneOption = None,
    image_size: common.ImageSizeOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    strict: common.StrictOption = False,
    cache: common.CacheOption = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Find likely wrong labels, outliers and near-duplicates, and decide on them in a page."""
    settings = {name: value for name, value in locals().items() if name not in ("as_json", "debug")}
    common.run_command(lambda: onchip.review(**settings), _show, as_json=as_json, debug=debug)


def _show(result: Result) -> None:
    from onchip.runs.scores import score_line

    suspects, work = result["suspects"], result["features"]
    if suspects:
        rows = [
            (one["path"], _text(one["label"]), _text(one["suggested"]), f"{one['score']:.2f}")
            for one in suspects[:PRINTED_SUSPECTS]
        ]
        echo_table(("image", "label", "suggested", "score"), rows, left=3)
        echo()
    echo_row("Score", f"{score_line(result)}, cross-validated on {result['count']:,} images")
    if result["advice"]:
        echo_row("Advice", " ".join(result["advice"]))
    echo_row("Suspects", f"{len(suspects):,}" + ", of which many may be right" * bool(suspects))
    echo_row("Outliers", f"{len(result['outliers']):,}")
    groups = len(result["duplicates"])
    echo_row("Duplicates", f"{groups:,} group{'s' * (groups != 1)}")
    echo_row(
        "Features", f"{work['model']}: {work['computed']:,} computed, {work['cached']:,} cached"
    )
    echo_row("Page", result["page"])


def _text(label: Any) -> str:
    return (", ".join(label) or "no label") if isinstance(label, list) else str(label)
