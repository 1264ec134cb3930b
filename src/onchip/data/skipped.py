"""Reports the images that are left out, and refuses if there are too many."""

import threading
from collections.abc import Sequence

from onchip.data.dataset import Problem
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.images import warn_of_frames

NAMED_AT_MOST = 20
TOLERATED_COUNT, TOLERATED_SHARE = 10, 0.1
SEE_ALL = "`onchip check` lists them all."


class Skipped:
    def __init__(self, total: int, *, strict: bool, training: bool) -> None:
        self.problems: list[Problem] = []
        self._total, self._strict, self._training = total, strict, training
        self._paths: set[str] = set()
        self._cut: set[str] = set()
        self._lock = threading.Lock()

    def add(self, problems: Sequence[Problem], among: int | None = None) -> None:
        """Name the new ones. `among` is how many images were looked at, if not yet all."""
        with self._lock:
            new = list({p.path: p for p in problems if p.path not in self._paths}.values())
            if not new:
                return
            before = len(self.problems)
            self._paths.update(problem.path for problem in new)
            self.problems.extend(new)
            self._refuse_too_many(among or self._total)
            for problem in new[: max(NAMED_AT_MOST - before, 0)]:
                notes.warn(f"Left out {problem.path}: {problem.message}.")
            if before <= NAMED_AT_MOST < len(self.problems):
                notes.warn(f"More files are left out; {SEE_ALL}")

    def add_first_frames(self, paths: Sequence[str]) -> None:
        """Name the new ones among these files, of which only the first frame is used."""
        with self._lock:
            before, new = len(self._cut), [path for path in paths if path not in self._cut]
            self._cut.update(new)
            if new and before < NAMED_AT_MOST:
                warn_of_frames(new)

    def _refuse_too_many(self, among: int) -> None:
        count = len(self.problems)
        many = count > max(TOLERATED_COUNT, TOLERATED_SHARE * among) or 2 * count >= self._total
        if not (self._strict or count >= self._total or (many and self._training)):
            return
        listed = "".join(f"\n  {problem.path}: {problem.message}" for problem in self.problems[:10])
        why = "--strict allows none" if self._strict else "that is too many to leave out"
        raise InputError(
            f"{count:,} of {max(among, count):,} images cannot be used, and {why}:{listed}",
            f"Repair or remove them; {SEE_ALL}",
        )
