"""A person's choices in `label`, which are in the fixes file before anything else sees them."""

import codecs
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import numpy as np

from onchip.core.files import sync, write_whole
from onchip.core.text import to_csv
from onchip.data.dataset import Dataset
from onchip.data.examples import Examples, text_id
from onchip.data.fixes import locate, with_classes_of
from onchip.data.fixes_file import COLUMNS, read_lines
from onchip.data.folder import file_stamp
from onchip.data.paths import relative_path
from onchip.runs import formats
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, OnchipError, require
from onchip.runtime.label_space import LabelSpace, comparable
from onchip.runtime.labels import has_label

MAX_CLASSES, MAX_NAME = 1000, 200

Action = Literal["relabel", "keep", "drop", "skip", "clear"]


class Change(NamedTuple):
    row: int
    action: Action
    label: str = ""


class Choices:
    """The images of all splits in one sequence of rows, with their labels as they now stand.

    Classes without an image and skipped images have no line in a fixes file, so a hidden file
    beside it keeps them. The caller keeps threads apart.

    Args:
        dataset: With its unlabelled images in their splits.
        file: The fixes file, which is continued if it exists.
        classes: Names to offer even if no image has them.

    Attributes:
        space: The classes. New ones are added at the end, and none is ever removed.
        labels: Of every row. Those of dropped images are missing.
        order: The rows in a random order that depends only on their paths.
        version: Counts the changes.
    """

    def __init__(self, dataset: Dataset, file: Path, classes: Sequence[str] = ()) -> None:
        self.file, self._notes = file, file.with_name(f".{file.name}.state")
        self._lock = filelock.FileLock(file.with_name(f".{file.name}.lock"), thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another `onchip label` is writing {file}.", "Stop it, or choose another --out."
            ) from None
        try:
            self._open(dataset, classes)
        except BaseException:
            self.close()
            raise

    def _open(self, dataset: Dataset, classes: Sequence[str]) -> None:
        self._stamp = file_stamp(self.file)
        lines = list(read_lines(self.file, None)) if self._stamp[0] else []
        own = {c.name for c in dataset.classes}
        self.dataset = dataset = with_classes_of(dataset, lines, check_spelling=False)
        fixes, not_found = locate(dataset, self.file, lines)
        self.space, self.version = dataset.label_space, 0
        splits = dataset.splits.items()
        self.paths = [relative_path(e, split, row) for split, e in splits for row in range(len(e))]
        self.rows = {path: row for row, path in enumerate(self.paths)}
        if len(self.rows) < len(self.paths):
            twice = next(path for row, path in enumerate(self.paths) if self.rows[path] != row)
            raise InputError(f"Two images have the path {twice}.", "Label them in separate steps.")
        self.order = np.argsort(np.fromiter(map(text_id, self.paths), np.uint64), kind="stable")
        self._given = np.concatenate([examples.labels for _, examples in splits])
        self.labels, self.actions = self._given.copy(), dict[int, str]()
        self._lines: dict[int, bytes] = {}
        # Lines about images that the data lacks now, as on a disk that is not mounted, are kept.
        missing = set(not_found)
        self._other_lines = [_encoded(line[1:]) for line in lines if line.path in missing]
        starts = dict(
            zip(dataset.splits, np.cumsum([0, *(len(e) for _, e in splits)]).tolist(), strict=False)
        )
        for (split, row), (action, label) in fixes.items():
            text = self.space.format(label) if action == "relabel" else ""
            self._set(Change(starts[split] + row, action, text))  # type: ignore[arg-type]
        kept = (
            formats.load_json(self._notes.read_bytes(), str(self._notes))
            if self._notes.exists() and self.file.exists()
            else {}
        )
        self.skipped = {self.rows[path] for path in kept.get("skipped", ()) if path in self.rows}
        self._stored: Any = None if self._notes.exists() else ([], [])
        self._offered: set[str] = set()
        self._own = own
        self.apply([], offered=[*kept.get("classes", ()), *classes], write=False)

    def __len__(self) -> int:
        return len(self.paths)

    def close(self) -> None:
        self._lock.release()

    def place(self, row: int) -> tuple[str, Examples, int]:
        """The split that holds a `row`, its examples, and the row among those."""
        for split, examples in self.dataset.splits.items():
            if row < len(examples):
                return split, examples, row
            row -= len(examples)
        raise IndexError(row)

    def text(self, row: int) -> str | None:
        """The label of a `row`, or None if it has none."""
        return self.space.format(self.labels[row]) if has_label(self.labels[[row]])[0] else None

    def was(self, row: int) -> str | None:
        """The label that the data itself gives a `row`, or None."""
        return self.space.format(self._given[row]) if has_label(self._given[[row]])[0] else None

    def with_action(self, action: str) -> np.ndarray:
        """A mask of the rows whose choice is this `action`."""
        mask = np.zeros(len(self), bool)
        mask[[row for row, own in self.actions.items() if own == action]] = True
        return mask

    def in_use(self) -> list[tuple[int, int]]:
        """The position and the number of images of each class that has some, or was added."""
        counts = enumerate(self.space.counts(self.labels).tolist())
        return [(i, n) for i, n in counts if n or self.space.names[i] in self._offered]

    def rename(self, name: str, to: str | None) -> list[Change]:
        """Rename a class, merge it into the class `to`, or remove it if it is empty.

        Returns:
            The changes that undo it.
        """
        if name not in self.space.names:
            raise InputError(f"There is no class {name!r}.", "Reload the page.")
        position = self.space.names.index(name)
        has = self.labels == position if self.space.exclusive else self.labels[:, position] == 1
        if to is None and has.any():
            raise InputError(f"{name} has images.", "Merge it into another class instead.")
        if to is not None and to != name and comparable(to).casefold() == name.casefold():
            return self._respell(position, comparable(to))

        def renamed(row: int) -> str:
            names = [name] if self.space.exclusive else self.space.value(self.labels[row])
            return ";".join(str(to) if own == name else own for own in names)

        changes = [Change(row, "relabel", renamed(row)) for row in np.flatnonzero(has).tolist()]
        return self.apply(changes, offered=[] if to is None else [to], withdrawn=name)

    def _respell(self, position: int, name: str) -> list[Change]:
        if self.space.names[position] in self._own:
            raise InputError(
                "Names that differ only in case are one class.", "Rename it in the data itself."
            )
        classes, before = list(self.space.classes), dict(vars(self))
        classes[position] = ImageClass.of(name)
        self.space = LabelSpace.of(self.space.task, classes)
        changes = [self._choice(row) for row, own in self.actions.items() if own == "relabel"]
        try:
            self.apply(changes, offered=[name])
        except BaseException:
            vars(self).update(before)
            raise
        return []

    def apply(
        self,
        changes: Sequence[Change],
        offered: Iterable[str] = (),
        withdrawn: str = "",
        write: bool = True,
    ) -> list[Change]:
        """Make all of some changes, or after an error none.

        Args:
            changes: A label may name new classes.
            offered: Classes to list even while they have no image.
            withdrawn: One that is no longer to be listed then.
            write: Whether to save them.

        Returns:
            The changes that undo them.
        """
        before = dict(vars(self))
        for name in ("labels", "actions", "_lines", "skipped"):
            setattr(self, name, before[name].copy())
        try:
            undo, offered = (
                [self._choice(change.row) for change in reversed(changes)],
                list(offered),
            )
            self._add_classes(
                {*offered, *(c.label for c in changes if c.action == "relabel")}, offered
            )
            for change in changes:
                self._set(change)
                (self.skipped.add if change.action == "skip" else self.skipped.discard)(change.row)
            added = (self.space.format(self.space.parse(name, "The class")) for name in offered)
            self._offered = self._offered - {withdrawn} | set(added)
            if write:
                self._save()
        except BaseException:
            vars(self).update(before | {"_stamp": self._stamp})
            raise
        self.version += 1
        return undo

    def _choice(self, row: int) -> Change:
        action = self.actions.get(row, "skip" if row in self.skipped else "clear")
        return Change(row, action, (self.text(row) or "") * (action == "relabel"))  # type: ignore[arg-type]

    def _add_classes(self, labels: set[str], first: Sequence[str]) -> None:
        for text in (*first, *sorted(labels)):
            valid = comparable(text) or (not self.space.exclusive and text not in first)
            require(bool(valid), "A class", text, "a name")
            require(
                self.space.exclusive or text not in first or ";" not in text,
                "A class",
                text,
                "without ;",
            )
            for name in self.space.new_names(text):
                if not self.space.new_names(name):  # The label names it twice.
                    continue
                valid = len(name) <= MAX_NAME and name.isprintable()
                require(valid, "A class", name, f"a name of up to {MAX_NAME} printable characters")
                count = len(self.space.classes)
                require(
                    count < MAX_CLASSES,
                    "The number of classes",
                    count + 1,
                    f"{MAX_CLASSES:,} at most",
                )
                self.space = LabelSpace.of(
                    self.space.task, [*self.space.classes, ImageClass.of(name)]
                )
                self.labels, self._given = (
                    self.space.relabel(own, np.arange(count)) for own in (self.labels, self._given)
                )

    def _set(self, change: Change) -> None:
        row, action, was = change.row, change.action, self.was(change.row)
        label = self._given[row]
        if action == "relabel":
            label = self.space.parse(change.label, "The choice")
            action = "keep" if self.space.format(label) == was else action
        self.labels[row] = self.space.missing(1)[0] if action == "drop" else label
        if action in ("skip", "clear"):
            self.actions.pop(row, None), self._lines.pop(row, None)
            return
        self.actions[row], text = action, self.space.format(label) if action == "relabel" else ""
        self._lines[row] = _encoded((self.paths[row], action, text, was or ""))

    def _save(self) -> None:
        if file_stamp(self.file) != self._stamp:
            raise InputError(
                f"Another program has changed {self.file}, so this choice was not saved.",
                "Start `onchip label` again, which reads that file.",
            )
        body = b"".join([*self._other_lines, *self._lines.values()])
        stored = [name for name in self.space.names if name in self._offered], sorted(self.skipped)
        try:
            if stored != self._stored:
                skipped = [self.paths[row] for row in stored[1]]
                write_whole(
                    self._notes, formats.dump_json({"classes": stored[0], "skipped": skipped})
                )
            write_whole(
                self.file, b"" if body.isascii() else codecs.BOM_UTF8, _encoded(COLUMNS), body
            )
        except OSError as error:
            raise OnchipError(
                f"Cannot write {self.file}: {error.strerror}. This choice was not saved.",
                "Close it in other programs, or free some disk space.",
            ) from None
        sync(self.file.parent)
        self._stamp, self._stored = file_stamp(self.file), stored


def _encoded(cells: Sequence[str]) -> bytes:
    return to_csv(cells, []).removeprefix(codecs.BOM_UTF8)
