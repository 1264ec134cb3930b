"""Picks the label, the split and the groups from the columns of `Rows`, or refuses if in doubt."""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import SPLITS, Dataset, Problem
from onchip.data.examples import concatenate
from onchip.data.sources import builtin, extra_images, layout
from onchip.data.sources.columns import Meaning, group_numbers, interpret, matches_by_chance
from onchip.data.sources.names import apply_names
from onchip.data.sources.rows import (
    NO_LABEL,
    NO_SPLIT,
    TRAIN,
    PathColumns,
    ReadOptions,
    Rows,
    Unused,
    Value,
    objects,
)
from onchip.data.sources.tables import NamesNoImages
from onchip.data.sources.values import (
    MISSING,
    LabelColumn,
    labels_in,
    plain_number,
    with_labels,
    with_task,
)
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, suggest

# With fewer images than this listed under two labels, they are mistakes.
MIN_REPEATED, MIN_REPEATED_SHARE = 3, 0.1
LIST_WORDS = layout.CONTAINER_WORDS | layout.word_set("label labels list set part annotations")


def resolve(rows: Rows, options: ReadOptions) -> Dataset:
    """Make a data set of what a reader found.

    Args:
        rows: The images and their columns.
        options: The task and the label that were asked for, and whether labels are needed.

    Returns:
        The data set. If optional labels cannot be settled, it has none, and a note says why.
    """
    if not options.labels_ignored:
        try:
            return _labelled(rows, options)
        except InputError as error:
            if not options.labels_optional:
                raise
            notes.note(f"Reading all images and ignoring their labels. {error.cause}")
    splits, format = np.zeros(len(rows), np.int8), "images"
    if rows.tables and not rows.folders:
        tables = [interpret(table, ReadOptions(labels_ignored=True)) for table in rows.tables]
        listed, splits = _images_of(tables), np.full(len(rows), NO_SPLIT, np.int8)
        splits[listed] = np.maximum(rows.split[listed], TRAIN)
        splits, format = _listed_splits(rows, tables, splits)[0], rows.tables[0].format
    dataset = _divided(rows, splits, {}, format, rows.problems)[0]
    return with_task(dataset, options.task or "single")


def _labelled(rows: Rows, options: ReadOptions) -> Dataset:
    paths, level, field = rows.folders, options.label_from("folder"), options.label_from("filename")
    has_classes = paths is not None and len(paths.classes) > 1
    rows, tables, unused = _interpreted(rows, options)
    if paths and (level, field) != (None, None):
        tables, labelled = _one_fold(tables), []
    else:
        if error := next((file.error for file in unused if file.is_needed), None):
            other = " To go by the folders instead, give --label folder." * has_classes
            raise InputError(error.cause, error.fix + other)
        tables = _one_fold(_requested(tables, rows.source, paths, options))
        labelled = _label_tables(tables, paths, options)
    # Boxes that are all of one class say less than file names do.
    is_open = not any(
        t.is_requested or not t.table.is_guess or len(set(t.labels or ())) > 1 for t in labelled
    )
    is_open &= level is None and not has_classes
    if (field is not None or is_open) and (named := rows.file_names()):
        paths, labelled = named, []
    _report(unused, bool(labelled or (paths and paths.classes[1:]) or level is not None))
    merged = _Merged(rows, labelled if paths else labelled or tables, options)
    titles: dict[str, str] = {}
    if paths and has_classes and labelled:
        if agreed := _as_folder_classes(merged, paths):
            (paths, titles), merged = agreed, _Merged(rows, [], options)
        elif not _outranks_folders(merged, paths, options):
            labelled, merged = [], _Merged(rows, [], options)
    lists = [t for t in tables if t in labelled or t.gives_splits or not paths]
    if paths and not merged.tables:
        dataset = _from_paths(rows, paths, lists, tables, options)
    else:
        dataset = _from_tables(rows, merged, lists, options)
    lines = (*rows.reading, *_left_out(dataset, unused, tables, lists))
    dataset = _named(dataset, {**rows.titles, **titles})
    dataset = builtin.identify(dataclasses.replace(dataset, reading=dataset.reading + lines))
    if rows.class_names and dataset.classes and dataset.label_space.has_classes:
        dataset = apply_names(dataset, rows.class_names)
    return with_task(dataset, options.task or dataset.task)


def _left_out(
    dataset: Dataset, unused: list[Unused], tables: list[Meaning], lists: list[Meaning]
) -> Iterator[str]:
    """Lines that say which images await labels, which files were not used, and why."""
    for split, images in dataset.unlabelled.items():
        yield f"Not labelled yet: {len(images):,} images in {split}, such as {images.path(0)}."
    for t in (t for t in tables if t not in lists):
        headings = first_few([name for name, cells in t.table.columns.items() if any(cells)], 8)
        why = f"It lists {len(_images_of([t])):,} images, but " + (
            "the labels come from elsewhere" if dataset.labelled else "no column looks like labels"
        )
        how = f". --label chooses among its columns: {headings}" if headings else ""
        unused = [*unused, Unused(t.table.path, why=why + how)]
    used = {path for t in lists for path in (t.table.path, *t.table.joined)}
    by_reason = collections.defaultdict(list)
    for file in (file for file in unused if file.path not in used):
        by_reason[file.why and f" {file.why}."].append(_short(file.path, dataset.source))
    yield from (f"Not used: {first_few(paths, 8)}.{why}" for why, paths in by_reason.items())


def _named(dataset: Dataset, titles: Mapping[str, str]) -> Dataset:
    classes = (ImageClass.of(c.id, titles.get(c.id, c.name)) for c in dataset.classes)
    return dataclasses.replace(dataset, classes=tuple(classes))


def _short(path: str, source: str) -> str:
    """`path` from the top of DATA."""
    inside = path.removeprefix(source)
    return inside[1:] if inside != path and inside[:1] in ("/", "\\") else path


def _note_skipped(rows: Rows, skipped: np.ndarray, why: str) -> None:
    if len(found := np.flatnonzero(skipped)):
        paths = first_few(list(map(rows.path, found[:3].tolist())))
        notes.note(f"Skipping {len(found):,} images {why}, such as {paths}.")


# Which tables give labels


def _interpreted(rows: Rows, options: ReadOptions) -> tuple[Rows, list[Meaning], list[Unused]]:
    """`rows` with any further splits, the tables to consider (training first), and the others."""
    tables, unused = [], list(rows.unused)
    for table in rows.tables:
        try:
            meaning = interpret(table, options)
        except InputError as error:
            unused.append(Unused(table.path, error, table.is_needed))
            continue
        if matches_by_chance(meaning, len(rows)):
            unused.append(Unused(table.path))
        else:
            tables.append(meaning)
    tables.sort(key=lambda t: bool(t.table.splits) and "train" not in t.table.splits)
    variants = _variants(tables)
    why = "It is a further split. To score it, give it to `onchip eval`"
    unused += [Unused(t.table.path, why=why) for t in variants]
    other_splits = np.concatenate([rows.other_splits, _images_of(variants)])
    rows = dataclasses.replace(rows, other_splits=other_splits)
    return rows, [t for t in tables if t not in variants], unused


def _report(unused: Iterable[Unused], is_labelled: bool) -> None:
    """If nothing labels the images, a table that could not be read is probably the cause."""
    for error in (file.error for file in unused if file.error and not file.is_needed):
        if isinstance(error, NamesNoImages):
            if not is_labelled:
                notes.note(error.cause)
        elif is_labelled:
            notes.note(f"Skipping a table. {error.cause}")
        else:
            raise error


def _requested(
    tables: list[Meaning], source: str, paths: PathColumns | None, options: ReadOptions
) -> list[Meaning]:
    """Take the labels from only those tables whose column or name --label gives."""
    if not options.label:
        return tables
    if any(t.is_requested for t in tables):
        unchosen = functools.partial(dataclasses.replace, labels=None, candidates=())
        return [t if t.is_requested else unchosen(t) for t in tables]
    wanted = set(layout.words(layout.stem(options.label)))
    if chosen := [t for t in tables if wanted and wanted <= set(layout.words(t.table.name))]:
        rest = [t for t in tables if t not in chosen and t.labels is None]
        chosen = [dataclasses.replace(t, is_guess=False, is_requested=True) for t in chosen]
        return chosen + [t for t in rest if not re.search(r"\d", t.table.name)]
    headings = [name for t in tables for name in t.table.columns if name]
    known = dict.fromkeys(headings + ["folder", "filename"] * bool(paths))
    fix = suggest(options.label, known) if known else ""
    options.refuse_label(tables[0].table.path if paths and len(tables) == 1 else source, fix)
    return tables


def _one_fold(tables: list[Meaning]) -> list[Meaning]:
    """Keep only the first of numbered lists that divide the same images (`train1`, `train2`)."""
    folds: dict[tuple[str, ...], list[Meaning]] = collections.defaultdict(list)
    for t in tables:
        near = Path(t.table.path).parent.name
        numbers = re.findall(r"\d+", f"{near if layout.is_group(near) else ''} {t.table.name}")
        if numbers and t.gives_splits:
            folds[tuple(numbers)].append(t)
    if len(folds) < 2:
        return tables
    first, *rest = folds.values()
    others = [t for fold in rest for t in fold]
    if np.isin(_images_of(others), _images_of(first)).mean() <= 0.5:
        return tables
    notes.note(
        f"The lists divide the same images in {len(folds)} ways. Using the first: "
        f"{first_few([t.table.path for t in first])}."
    )
    return [t for t in tables if t not in others]


def _variants(tables: list[Meaning]) -> list[Meaning]:
    """The lists such as `test_ood.csv` beside `test.csv`, which name other images."""
    held = [t for t in tables if t.table.splits in ({"val"}, {"test"}) and not t.split_description]
    words = {t: set(layout.other_words(t.table.name)) - LIST_WORDS for t in held}
    return [
        t
        for t in held
        if (plain := [o for o in held if o.table.splits == t.table.splits and words[o] < words[t]])
        and not np.isin(t.table.images, _images_of(plain)).any()
    ]


def _images_of(tables: Iterable[Meaning]) -> np.ndarray:
    images = np.concatenate([np.zeros(0, int), *(t.table.images for t in tables)])
    return np.flatnonzero(np.bincount(images[images >= 0]))


def _label_tables(
    tables: list[Meaning], paths: PathColumns | None, options: ReadOptions
) -> list[Meaning]:
    """The tables to take labels from. One that is known to hold labels displaces a guess."""

    def overlaps(table: Meaning, others: Iterable[Meaning]) -> bool:
        return bool(np.isin(table.table.images, _images_of(others)).any())

    labelled = [t for t in tables if any(t.labels or ())]
    certain = [t for t in labelled if not t.is_guess]
    labelled = [t for t in labelled if t in certain or not overlaps(t, certain)]
    has_classes = paths is not None and len(paths.classes) > 1
    for t in (t for t in tables if t.candidates):
        yields = paths and has_classes and t.is_guess and not paths.only_group
        is_covered = t.table.splits == {"test"} or overlaps(t, labelled) if paths else labelled
        if not (is_covered or (yields and options.task != "number")):
            raise InputError(
                f"Cannot tell which column of {t.table.path} is the label: "
                f"{first_few([*t.candidates], 8)}.",
                f"Choose with --label, as in: --label {t.candidates[0]!r}"
                + ", or --label folder" * has_classes,
            )
    return labelled


class _Merged:
    """One column of labels from several tables, and the table and row that give each."""

    def __init__(self, rows: Rows, tables: Sequence[Meaning], options: ReadOptions) -> None:
        self.rows, self.tables, count = rows, tables, len(rows) if tables else 0
        self.values = objects([NO_LABEL]).repeat(count)
        self.origins = np.full((count, 2), -1, np.int32)
        self.conflicts: dict[int, Problem] = {}
        # Tables of names go first, so that a table of class numbers can be translated into them.
        for table in sorted(tables, key=_has_numbers) if tables[1:] else tables:
            self._add(table, options)

    @property
    def listed(self) -> np.ndarray:
        return self.origins[:, 0] >= 0

    def where(self, row: int) -> str:
        number, position = self.origins[row].tolist()
        return self.tables[number].table.where(position) if number >= 0 else self.rows.path(row)

    def _add(self, meaning: Meaning, options: ReadOptions) -> None:
        table, labels, number = meaning.table, self._translated(meaning), self.tables.index(meaning)
        images, first = np.unique(table.images, return_index=True)
        new = first[(images >= 0) & ~self.listed[images]]
        self.values[table.images[new]] = labels[new]
        self.origins[table.images[new]] = np.stack([np.full(len(new), number), new], axis=1)
        repeated: set[int] = set()
        is_again = table.images >= 0
        is_again[new] = False
        for position in np.flatnonzero(is_again).tolist():
            row = int(table.images[position])
            label, old, is_own = labels[position], self.values[row], self.origins[row, 0] == number
            if label and old in ("", NO_LABEL, "[]"):
                self.values[row], self.origins[row] = label, (number, position)
            elif label in ("", NO_LABEL) or _plain(label) == _plain(old):
                continue
            elif options.task == "multi" and is_own:
                self.values[row] = tuple(dict.fromkeys((*labels_in(old), *labels_in(label))))
            else:
                message = f"{self.where(row)} says {old!r}, but {table.where(position)} {label!r}"
                self.conflicts[row] = Problem(self.rows.path(row), "conflict", message)
                repeated |= {row} if is_own else set()
        if not options.task and len(repeated) >= max(
            MIN_REPEATED, MIN_REPEATED_SHARE * len(images)
        ):
            raise InputError(
                f"{table.path} lists {len(repeated):,} images more than once, with different "
                f"labels: {self.conflicts[min(repeated)].message}.",
                "Give --task multi if they have several labels, or --task single to skip them.",
            )

    def _translated(self, meaning: Meaning) -> np.ndarray:
        """The table's labels in the terms of the earlier tables. Refuses if they are unrelated."""
        table = meaning.table
        labels = objects(meaning.labels or [""] * len(table.images))
        shared = (table.images >= 0) & self.listed[table.images]
        both = zip(labels[shared], self.values[table.images[shared]], strict=True)
        pairs = [(_plain(new), _plain(old)) for new, old in both if new and old]
        if len(pairs) < MIN_REPEATED or 2 * sum(new != old for new, old in pairs) <= len(pairs):
            return labels
        if _has_numbers(meaning) and (names := _one_to_one(set(pairs))):
            return objects(names.get(_plain(label), label) for label in labels)
        other = self.tables[self.origins[table.images[shared][0], 0]].table
        word = next((w for w in layout.words(table.name) if w not in layout.words(other.name)), "")
        raise InputError(
            f"{other.path} and {table.path} give the same images different labels.",
            "Give one of them as DATA, or choose with --label and a column or a word of the "
            f"table's name, as in: --label {word or meaning.heading}",
        )


def _has_numbers(table: Meaning) -> bool:
    return all(re.fullmatch(r"[\d.]*", str(label)) for label in set(table.labels or ()))


def _plain(value: Value) -> Value:
    """A value in the form in which it is compared: `1.0` is `1`, and `["cat"]` is `cat`."""
    found = labels_in(value)
    return plain_number(found[0]) if len(found) == 1 else tuple(sorted(found))


def _one_to_one(pairs: Collection[tuple[Value, Value]]) -> dict[Value, Value]:
    """Distinct pairs as a mapping if each side determines the other, and otherwise nothing."""
    mapping = dict(list(pairs))
    return mapping if len(pairs) == len(mapping) == len(set(mapping.values())) else {}


# Tables beside class folders


def _is_given(value: Value) -> bool:
    return value != "" and not MISSING.fullmatch(str(value))


def _compared(merged: _Merged, paths: PathColumns) -> collections.Counter[tuple[Value, Value]]:
    """How many images have each pair of a table's label and a folder's."""
    plain = {value: _plain(value) for value in set(merged.values) if _is_given(value)}
    both = zip(merged.values, paths.label, strict=True)
    return collections.Counter((plain[value], id) for value, id in both if id and value in plain)


def _spelling(name: Value) -> Value:
    if isinstance(name, tuple):
        return name
    return name.lstrip("0") or "0" if name.isdigit() else "".join(layout.words(name))


def _as_folder_classes(merged: _Merged, paths: PathColumns) -> tuple[PathColumns, dict] | None:
    """If the tables only repeat the class folders: those, completed by the tables; and names."""
    pairs, classes = _compared(merged, paths), dict.fromkeys(filter(None, paths.label))
    mapping, by_spelling = _one_to_one(pairs), {_spelling(id): id for id in classes}
    if merged.conflicts or (pairs and not mapping) or any(isinstance(v, tuple) for v in mapping):
        return None
    if any(by_spelling.get(_spelling(value), id) != id for value, id in mapping.items()):
        return None
    numbered = all(map(str.isdigit, classes))
    if renamed := {id: str(v) for v, id in mapping.items() if _spelling(v) != _spelling(id)}:
        if paths.only_group or any(table.is_requested for table in merged.tables):
            return None
        # Only numbers on one side and names on the other are the same classes.
        if numbered == all(map(str.isdigit, renamed.values())):
            return None
    label, lacking = paths.label.copy(), paths.label == ""
    plain = {v: _plain(v) for v in set(merged.values[lacking]) if v and _is_given(v)}
    ids = {v: mapping.get(p) or by_spelling.get(_spelling(p), p) for v, p in plain.items()}
    if not pairs and classes.keys().isdisjoint(ids.values()):
        return None
    found = (ids.get(value, "") for value in merged.values[lacking])
    label[lacking] = objects(id if isinstance(id, str) else "" for id in found)
    names = first_few([Path(t.table.path).name for t in merged.tables], 3)
    origin = f"{paths.label_origin}, {'and' if ids else 'which agree with'} {names}"
    doubt = None if pairs else paths.doubt
    paths = dataclasses.replace(paths, label=label, label_origin=origin, doubt=doubt)
    return paths, renamed if numbered else {}


def _outranks_folders(merged: _Merged, paths: PathColumns, options: ReadOptions) -> bool:
    """Whether tables that differ from the class folders give the labels. Refuses if in doubt."""
    first, pairs = merged.tables[0], _compared(merged, paths)
    path, listed = first.table.path, merged.listed & (paths.split != NO_SPLIT)
    if first.is_requested or paths.only_group or not listed.any():
        return True
    if not paths.label[listed].astype(bool).any() and TRAIN not in paths.split[listed]:
        notes.warn(f"The labels in {path} are not the class folders' names, so are not used.")
        return False
    if listed[paths.in_first_split].mean() < 0.5:
        notes.warn(
            f"{path} differs from the folders, but lists only {listed.sum():,} images, so "
            "the folders give the labels. To go by the table, give it as DATA."
        )
        return False
    folders, values = set(map(_spelling, set(paths.label) - {""})), {value for value, _ in pairs}
    uses_folder_names = any(_spelling(x) in folders for value in values for x in labels_in(value))
    if all(t.is_guess for t in merged.tables) and not uses_folder_names:
        if not 1 < len(values) <= pairs.total() / 2 and options.task != "number":
            return False
        if options.task in (None, "single"):
            raise InputError(
                f"The classes may be the folders {first_few(paths.classes, 3)}, or "
                f"{first.description and first.description + ' of '}{path}, which has "
                f"{first_few(sorted(map(str, values)), 3)}.",
                f"Choose with --label folder or --label {first.heading or first.table.name!r}.",
            )
    differing = [(v, id) for v, id in pairs if isinstance(v, str) and _spelling(v) != _spelling(id)]
    count = sum(pairs[pair] for pair in differing)
    # Numbered shards share their names with numbered classes by chance.
    by_chance = all(str(id).isdigit() for id in folders) and 2 * count >= pairs.total()
    if uses_folder_names and count and not by_chance:
        value, id = differing[0]
        inside = np.flatnonzero(paths.label == id).tolist()
        row = next(row for row in inside if _plain(merged.values[row]) == value)
        notes.warn(
            f"{path} disagrees with the folders on {count:,} images, and gives the labels: "
            f"{merged.rows.path(row)} is {value!r}. To go by the folders, give --label folder."
        )
    return True


# Splits, groups and the data set


def _listed_splits(
    rows: Rows, lists: Sequence[Meaning], default: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's split, and a mask of the images that a list or a split column mentions."""
    listed, mentioned = np.full(len(rows), NO_SPLIT, np.int8), np.zeros(len(rows), bool)
    for t in (t for t in lists if t.gives_splits):
        found = t.table.images >= 0
        # An image that is listed for training and for testing is only tested on.
        np.maximum.at(listed, t.table.images[found], t.splits[found])
        mentioned[t.table.images[found]] = True
    default = np.where(mentioned, np.maximum(default, TRAIN), default)
    default[rows.other_splits] = NO_SPLIT
    return np.where(listed == NO_SPLIT, default, listed), mentioned


def _split_origin(lists: Sequence[Meaning], source: str) -> str:
    found = []
    for t in (t for t in lists if t.gives_splits):
        column, path = t.split_description, _short(t.table.path, source)
        joined = any(Path(other).stem in column for other in t.table.joined)
        found.append(f"{column}{', joined to' if joined else ' of'} {path}" if column else path)
    return first_few(found)


def _skip_unlisted(rows: Rows, splits: np.ndarray, mentioned: np.ndarray) -> None:
    """Where lists name the training images, other images are not trained on."""
    if (mentioned & (splits == TRAIN)).any():
        unlisted = ~mentioned & (splits == TRAIN)
        _note_skipped(rows, unlisted, "that are in none of the lists of splits")
        splits[unlisted] = NO_SPLIT


def _table_groups(tables: Sequence[Meaning], count: int) -> dict[str, np.ndarray]:
    """The tables' other columns, for --group-by. An image's first cell that is not empty counts."""
    groups = {}
    for heading in dict.fromkeys(heading for t in tables for heading in t.others):
        column = objects([""]).repeat(count)
        for t in (t for t in reversed(tables) if heading in t.others):
            cells = objects(t.others[heading])
            filled = np.flatnonzero((t.table.images >= 0) & cells.astype(bool))[::-1]
            column[t.table.images[filled]] = cells[filled]
        groups[heading] = group_numbers(column)
    return groups


def _divided(
    rows: Rows,
    splits: np.ndarray,
    groups: Mapping[str, np.ndarray],
    format: str,
    problems: Sequence[Problem],
    *reading: str,
) -> tuple[Dataset, np.ndarray]:
    """The images in their splits, without labels; and their positions in `rows`."""
    chosen = {split: np.flatnonzero(splits == number) for number, split in enumerate(SPLITS)}
    dataset = Dataset(
        source=rows.source,
        format=format,
        classes=(),
        splits={s: rows.take(s, found, groups) for s, found in chosen.items() if len(found)},
        problems=tuple(problems),
        reading=reading,
        masks=rows.masks,
    )
    return dataset, np.concatenate(list(chosen.values()))


def _from_paths(
    rows: Rows,
    paths: PathColumns,
    lists: list[Meaning],
    tables: list[Meaning],
    options: ReadOptions,
) -> Dataset:
    """The labels of folders or file names, with the splits of any lists."""
    if paths.doubt:
        raise paths.doubt
    (splits, mentioned), origin = _listed_splits(rows, lists, paths.split), paths.split_origin
    _note_skipped(rows, splits == NO_SPLIT, "outside the classes and splits")
    if (splits != paths.split).any():
        origin = _split_origin(lists, rows.source)
        if (splits[mentioned] != np.maximum(paths.split[mentioned], TRAIN)).any():
            _skip_unlisted(rows, splits, mentioned)
    for table in (t.table for t in lists if t.table.problems):
        notes.warn(
            f"{len(table.problems):,} rows of {table.path} match no single image, such as "
            f"{table.problems[0].path}: {table.problems[0].message}."
        )
    if paths.merges_folders:
        splits[extra_images.copied_files(rows, paths.label, splits)] = NO_SPLIT
    _refuse_case_clash(paths.label, splits)
    groups = _table_groups(tables, len(rows)) | paths.groups
    reading = f"Labels: {paths.label_origin}.", f"Splits: {origin}."
    dataset, order = _divided(rows, splits, groups, "image folders", rows.problems, *reading)
    column = LabelColumn(
        paths.label[order],
        lambda _: paths.missing,
        rows.source,
        verbatim=True,
        is_pending=paths.is_pending[order],
    )
    return with_labels(dataset, column, keep_unlabelled=options.labels_optional)


def _refuse_case_clash(labels: np.ndarray, splits: np.ndarray) -> None:
    """`train/cats` with `val/Cats` would score every cat as wrong."""
    trained = set(labels[splits == TRAIN])
    folded = {id.casefold(): id for id in trained}
    for number, split in enumerate(SPLITS):
        for id in sorted(set(labels[splits == number]) - trained):
            if twin := folded.get(id.casefold()):
                raise InputError(
                    f"The class {twin!r} of train is spelt {id!r} in {split}.",
                    "Give the two folders the same name.",
                )


def _from_tables(
    rows: Rows, merged: _Merged, lists: list[Meaning], options: ReadOptions
) -> Dataset:
    """The labels of tables."""
    first, listed, values = merged.tables[0], merged.listed, merged.values.copy()
    default = np.where(listed, np.maximum(rows.split, TRAIN), NO_SPLIT)
    splits, mentioned = _listed_splits(rows, lists, default)
    _note_skipped(rows, listed & (splits == NO_SPLIT), "of a further split")
    if any(t.labels is None and "train" in t.table.splits for t in lists):
        _skip_unlisted(rows, splits, mentioned)
    unlisted = np.zeros(len(rows), bool)
    if not rows.only_listed:
        unlisted = ~(listed | mentioned)
        unlisted[list(rows.copies)] = False
        splits = np.where(unlisted & ~np.isin(rows.split, splits), rows.split, splits)
        _note_skipped(rows, unlisted & (splits == NO_SPLIT), "that no table lists")
    # A split that no table labels keeps its class folders, if they are the tables' classes.
    for split in range(len(SPLITS)):
        if rows.folders and split not in splits[listed]:
            chosen = (splits == split) & rows.folders.label.astype(bool)
            if not set(map(_plain, set(values))).isdisjoint(rows.folders.label[chosen]):
                values[chosen] = rows.folders.label[chosen]
    splits[list(merged.conflicts)] = NO_SPLIT
    problems = [problem for t in merged.tables for problem in t.table.problems]
    problems += [*rows.problems, *merged.conflicts.values()]
    if problems and not (listed.any() and (splits != NO_SPLIT).any()):
        raise InputError(
            f"No row of {first.table.path} can be used: {problems[0].path}: {problems[0].message}.",
            "Give each image's path from the table's folder, and one label.",
        )
    names = first_few([*dict.fromkeys(_short(t.table.path, rows.source) for t in merged.tables)])
    origin = _split_origin(lists, rows.source) or rows.split_origin
    dataset, order = _divided(
        rows,
        splits,
        rows.groups | _table_groups(lists, len(rows)),
        first.table.format,
        problems,
        f"Labels: {first.describe(names)}.",
        f"Splits: {origin if (splits > TRAIN).any() else 'none in the data'}.",
    )
    titles = first.table.class_names.get(first.heading, ())
    column = LabelColumn(
        values[order],
        lambda position: merged.where(order[position]),
        first.table.path,
        heading=first.heading,
        all_classes=first.all_classes,
        are_classes=bool(titles),
        verbatim=first.table.verbatim,
    )
    dataset = with_labels(dataset, column, options.task, keep_unlabelled=options.labels_optional)
    unlisted[rows.other_splits] = False
    dataset = _with_left_out(dataset, rows, unlisted & (splits == NO_SPLIT))
    return _named(dataset, {str(number): title for number, title in enumerate(titles)})


def _with_left_out(dataset: Dataset, rows: Rows, chosen: np.ndarray) -> Dataset:
    """`dataset`, with the `chosen` rows among those that a fixes file may label."""
    left_out, splits = dict(dataset.left_out), np.maximum(rows.split, TRAIN)
    for number, split in enumerate(SPLITS):
        if len(found := np.flatnonzero(chosen & (splits == number))):
            both = [left_out[split]] if split in left_out else []
            parts = [*both, rows.take(split, found, {})]
            blank = [
                dataclasses.replace(p, labels=dataset.label_space.missing(len(p))) for p in parts
            ]
            left_out[split] = concatenate(blank)
    return dataclasses.replace(dataset, left_out=left_out)
