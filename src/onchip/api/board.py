"""`onchip.board`."""

import contextlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from onchip.reporting.event_file import PREFIX
from onchip.reporting.page import TENSORBOARD
from onchip.reporting.server import Board
from onchip.runs.folder import RECORD, RunFolder, local_run
from onchip.runtime import notes
from onchip.runtime.errors import InputError, require


def board(*runs: str | os.PathLike[str], port: int | None = None) -> Board:
    """Start TensorBoard on loopback, and return once its page and the runs' curves answer.

    Args:
        *runs: Each is a run's folder or bucket address, or a folder of runs.
        port: Where to listen. By default 6006, or any free port if that is taken.

    Returns:
        A dict of `url`, `runs` and `pid`. The server runs until its `stop()`, the end of a `with`
        block on it, or Python's exit.
    """
    require(port is None or 0 <= port < 2**16, "--port", port, "from 0 to 65535")
    if not runs:
        raise InputError("There is no run to show.", "Give one or more run folders.")
    found = (run.resolve() for given in runs for run in _runs_in(local_run(given)))
    paths = list(dict.fromkeys(found))
    _mention_profiles(paths)
    with contextlib.ExitStack() as until_ready, contextlib.ExitStack() as links:
        if len(paths) == 1:
            source = f"--logdir={paths[0] / TENSORBOARD}"
        else:
            logs = [_without_comma(path / TENSORBOARD, links) for path in paths]
            source = f"--logdir_spec={logdir_spec(dict(zip(names(paths), logs, strict=True)))}"
        server = until_ready.enter_context(Board([source], port))
        server.cleanup.push(links.pop_all())
        server.wait_for_data(sum(len({r["split"] for r in RunFolder(p).metrics()}) for p in paths))
        until_ready.pop_all()
    return server


def names(paths: Sequence[PurePath]) -> list[str]:
    """The shortest ends of the paths that tell them apart, in letters that `logdir_spec` allows."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        ends = [re.sub(r"[,:\\]+", "_", "/".join(p.parts[-length:])).lstrip("/") for p in paths]
        # On Windows, TensorBoard takes a name of one letter for a drive.
        ends = [f"run {end}" if len(end) < 2 else end for end in ends]
        if len(set(ends)) == len(ends):
            return ends
    return [f"{end} ({number})" for number, end in enumerate(ends, start=1)]


def logdir_spec(logs: Mapping[str, PurePath]) -> str:
    """TensorBoard cuts each entry at its first colon, so a name must precede a drive letter."""
    return ",".join(f"{name}:{path}" for name, path in logs.items())


def _runs_in(path: Path) -> list[Path]:
    inside = sorted(found.parent for found in path.glob(f"*/{RECORD}"))
    runs = [path] if RunFolder(path).holds_run() else inside
    if not runs:
        raise InputError(
            f"{path} {'holds no run' if path.exists() else 'does not exist'}.",
            "Give a folder that `onchip train` wrote, or a folder of those.",
        )
    logged = [run for run in runs if any((run / TENSORBOARD).glob(f"*/{PREFIX}.*"))]
    if not logged:
        raise InputError(
            f"{path} has no TensorBoard events.",
            "They begin with the first step. `onchip report` draws the curves without them.",
        )
    for run in sorted(set(runs) - set(logged)):
        notes.note(f"{run} is left out, because it has no TensorBoard events.")
    return logged


def _without_comma(path: Path, links: contextlib.ExitStack) -> Path:
    """`logdir_spec` has no way to quote one, so such a folder is given through a link."""
    if "," not in str(path):
        return path
    link = Path(links.enter_context(tempfile.TemporaryDirectory(prefix="onchip-"))) / "run"
    try:
        link.symlink_to(path, target_is_directory=True)
    except OSError:
        raise InputError(
            f"TensorBoard cannot show {path.parent} beside other runs: its path has a comma.",
            "Rename it, or show it alone.",
        ) from None
    return link


def _mention_profiles(paths: Sequence[Path]) -> None:
    profiled = [path for path in paths if (path / TENSORBOARD / "plugins" / "profile").is_dir()]
    if profiled and not importlib.util.find_spec("xprof"):
        notes.note("To see the profile as well, run `pip install xprof`.")
    elif profiled and len(paths) > 1:
        notes.note(f"The profile viewer takes one run at a time: `onchip board {profiled[0]}`.")
