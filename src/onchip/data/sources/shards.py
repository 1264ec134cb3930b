"""Sorts the files of a packed format into splits, by their names."""

import collections
import re
from collections.abc import Mapping, Sequence

from onchip.core.text import first_few
from onchip.data.folder import Entry
from onchip.data.sources import layout
from onchip.data.sources.rows import Unused
from onchip.runtime import notes
from onchip.runtime.errors import InputError

SHARD_NAME = re.compile(r"(.*)[-_](\d{1,6})-of-(\d{1,6})")


def shard_splits(entries: Sequence[Entry], source: str) -> tuple[dict[Entry, str], list[Unused]]:
    """Find each file's split, and warn of missing shards.

    Args:
        entries: The files.
        source: Names the data in messages.

    Returns:
        The split of each file to read; and those of other splits, such as `extra` or `test_ood`.
    """
    present = collections.Counter(
        (found[1], int(found[3]))
        for folder, index in entries
        if len(folder) > 1 and (found := SHARD_NAME.match(folder.name(index)))
    )
    for (name, total), count in present.items():
        if count < total:
            notes.warn(f"Only {count:,} of the {total:,} shards of {name} are in {source}.")
    named = {(f, n): layout.split_of_file(f.parts, f.name(n)) for f, n in entries}
    default = None if "train" in named.values() else "train"
    splits = {entry: split for entry in named if (split := named[entry] or default)}
    for split in ("val", "test"):
        for entry in _variants(splits, split, source):
            del splits[entry]
    return splits, [Unused(f.path(n)) for f, n in entries if (f, n) not in splits]


def _variants(splits: Mapping[Entry, str], split: str, source: str) -> list[Entry]:
    """The files such as `test_ood` beside `test`, whose images must not be scored as one split."""

    def words(entry: Entry) -> frozenset[str]:
        name = entry[0].name(entry[1])
        own = found[1] if (found := SHARD_NAME.match(name)) else layout.stem(name)
        return frozenset(layout.other_words(own) if layout.split_mentioned(name) else ())

    own = {entry: words(entry) for entry in splits if splits[entry] == split}
    kinds, trained = set(own.values()), {words(e) for e in splits if splits[e] == "train"}
    kept = kinds & trained or {kind for kind in kinds if all(kind <= other for other in kinds)}
    if kinds and not kept:
        names = {kind: folder.name(index) for (folder, index), kind in own.items()}
        raise InputError(
            f"{source} holds several {split} splits: {first_few(sorted(names.values()))}.",
            "Keep the files of one of them in the folder, and score the others with `onchip eval`.",
        )
    return [entry for entry, kind in own.items() if kind not in kept]


def array_splits(parts: Sequence[tuple[Entry, str | None]], source: str) -> list[str | None]:
    """Find the splits of files of pixels, where a split is one file or numbered ones.

    Args:
        parts: A file, and the split if its content gives one.
        source: Names the data in messages.

    Returns:
        The split of each part, or None if it is not used. A lone file is for training.
    """
    named = shard_splits([entry for entry, own in parts if not own], source)[0]
    has_train = any(own == "train" for _, own in parts)
    splits: list[str | None] = []
    files: dict[str | None, dict[tuple[str, int], str]] = collections.defaultdict(dict)
    for (folder, index), own in parts:
        name = folder.name(index)
        split = own or (named.get((folder, index)) if len(parts) > 1 else "train")
        is_extra = has_train and not (own or layout.split_of_file(folder.parts, name))
        key = name, folder.stamp(index)[0]  # Kaggle often has the same file in two folders.
        splits.append(None if is_extra or key in files[split] else split)
        files[splits[-1]][key] = folder.path(index)
    for split, found in files.items():
        if split and len({layout.without_numbers(name) for name, _ in found}) > 1:
            raise InputError(
                f"{source} holds several data sets: {first_few([*found.values()])}.",
                "Give one; and another as --val.",
            )
    return splits
