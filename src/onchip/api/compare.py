"""`onchip.compare`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from onchip.benchmarking import entries, ranking, results
from onchip.core.files import write_whole
from onchip.reporting import comparison
from onchip.results import CompareResult
from onchip.runs.record import MAIN_METRICS
from onchip.runtime.errors import InputError, NewerFormat
from onchip.runtime.versions import FORMAT

PathLike = str | os.PathLike[str]


def compare(
    *sources: PathLike | dict[str, Any] | Iterable[PathLike | dict[str, Any]],
    target_accuracy: float | None = None,
    markdown: PathLike | None = None,
    csv: PathLike | None = None,
    html: PathLike | None = None,
) -> CompareResult:
    """Compare the speed, cost and scores of runs and benchmark results.

    Args:
        *sources: Run folders, `run.json` files, result files of `bench`, what `train` or `bench`
            returned, or lists of those.
        target_accuracy: Rank runs by their time to this accuracy, a fraction.
        markdown: A file to write the comparison to as Markdown.
        csv: A file to write the rows to as CSV.
        html: A file to write a page with charts to.

    Returns:
        The `verdict` on speed and cost, `groups` with their `rows`, `scores` with a significance
        test of the best run against each other one, `notes`, and the files that were `written`.

    Raises:
        InputError: A source cannot be read or holds no measurement, or an output would replace one.
    """
    names = list(dict.fromkeys(_names(sources)))
    if not names:
        raise InputError("There is nothing to compare.", entries.EXPECTED)
    loaded = {name: entries.load(name) for name in names}
    writers = (markdown, comparison.markdown), (csv, comparison.csv), (html, comparison.page)
    outputs = [(_output(path), write) for path, write in writers if path is not None]
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise InputError("Two of the outputs are the same file.", "Give each a name of its own.")
    benched = {
        name: entries.from_result(name, document)
        for name, (document, _) in loaded.items()
        if document.get("kind") == results.KIND
    }
    for name in names if target_accuracy is not None else ():
        if name not in benched and MAIN_METRICS[loaded[name][0]["task"]] != "accuracy":
            raise InputError(
                f"{name} predicts several labels or a number, so it has no accuracy to reach.",
                "Leave out --target-accuracy.",
            )
    target = _target(target_accuracy, benched.values())
    read = [benched.get(name) or entries.from_run(name, *loaded[name], target) for name in names]
    if not any(source.entries for source in read):
        reasons = [note for source in read for note in source.notes]
        raise InputError("None of these holds a measurement.", "\n".join(reasons[:6]))
    found = {"format": FORMAT, "kind": "comparison", **ranking.comparison(read)}
    if target and target not in (group["target_accuracy"] for group in found["groups"]):
        found["notes"].append(f"Not every row was timed to {target:.2%}, so none is ranked by it.")
    for path, write in outputs:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, write(found))
    return cast(CompareResult, found | {"written": [str(path) for path, _ in outputs]})


def _names(sources: Iterable[Any]) -> Iterable[str]:
    for source in sources:
        if isinstance(source, dict) and "path" in source:
            source = source["path"]
        if isinstance(source, str | os.PathLike):
            yield os.fspath(source)
        elif isinstance(source, Iterable) and not isinstance(source, dict | bytes):
            yield from _names(source)
        else:
            raise InputError(f"A {type(source).__name__} cannot be compared.", entries.EXPECTED)


def _target(asked: float | None, benched: Iterable[entries.Measurements]) -> float | None:
    """Runs are timed to the accuracy asked for, or else to the one that the benchmarks share."""
    if asked is not None:
        return results.checked_accuracy(asked)
    targets = {e.to_target.accuracy for source in benched for e in source.entries if e.to_target}
    return targets.pop() if len(targets) == 1 else None


def _output(given: PathLike) -> Path:
    """Refuses to overwrite a result, as `--csv a.json b.json` would."""
    path = Path(given).expanduser()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file.", "Give the name of a file to write.")
    try:
        entries.load(path)
    except NewerFormat:
        pass
    except InputError:
        return path
    raise InputError(f"{path} holds a result, which would be lost.", "Give another file to write.")
