"""The ways in which file and folder names may say that images belong together.

These are only proposals. `groups.py` accepts one if the images agree with it.
"""

import collections
import dataclasses
import enum
import re
from collections.abc import Iterator, Sequence

import numpy as np

MAX_PREFIX_WORDS = 6
MIN_NUMBERED = 12
"""Fewer numbered sets than this may as well be sub-classes, such as the ten digits."""

_EDIT = (
    r"(?:aug(?:mented|mentation)?|[hv]?flip(?:p?ed)?(?:lr|ud|tb|[hvxy])?|mirror(?:ed)?|cop(?:y|ie|ia)"
    r"|kopie|rot(?:ated?|ation)?|\d+deg[a-z]*|nois[ey]|blur(?:red)?|bright(?:er|ness)?|dark(?:er)?"
    r"|contrast|crop(?:ped)?|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?|resized?|scaled|edited"
    r"|orig(?:inal)?)"
)
_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+")
_AUGMENTOR = re.compile(r".*?_original_(.+)\.[a-z]+_[0-9a-f]{8}-[0-9a-f-]{27}")
_EDIT_AFTER = re.compile(rf"(?<=[^-_. (])[-_. (]+{_EDIT}(?![a-z]).*")
_EDIT_BEFORE = re.compile(rf"^(?:{_EDIT}\d*(?: of)?[-_. ]+)+")
_FRAME = re.compile(r"(.*?[^-_. ])(?:[-_. ]*(?:frame|frm)[-_ ]?\d|[._](?:mp4|mov|avi|mkv)[-_.])")
_SPECIMEN = re.compile(
    r"(?<![a-z])(?:patient|subject|subj|participant|person|case|study|specimen|sample|slide|lesion"
    r"|plant|tree|animal|individual|object|video|vid|clip|seq|sequence|scene|track)[-_ ]?(?:id)?\d+"
)
_SUBSET = re.compile(
    r"(?<![a-z])(?:(?:sub)?(?:class|type|category)|kind|breed|species|variety|grade|label|style"
    r"|digit|shard|batch|chunk|part|fold|n\d{8})(?![a-z])"
)
_SEPARATOR = re.compile(r"[-_. ]+")
_WORD_WITH_DIGIT = re.compile(r"[^-_. ]*\d[^-_. ]*")


class Naming(enum.Enum):
    """What the names alone suggest."""

    RELATED = enum.auto()
    """They mark copies or frames."""
    SPECIMENS = enum.auto()
    """They count patients, plants or the like."""
    NUMBERED = enum.auto()
    """They count something, which may be shards."""
    WORDS = enum.auto()
    """They may be sub-classes."""


@dataclasses.dataclass(frozen=True)
class Proposal:
    what: str
    """The members of a group, for a message."""
    keys: np.ndarray
    """A number for each image, equal within a group, and -1 for none."""
    naming: Naming


def proposals(paths: Sequence[str]) -> Iterator[Proposal]:
    """Groupings that the `paths` of some images suggest, the most certain first."""
    folders, stems = [], []
    for path in paths:
        folder, _, name = path.casefold().rpartition("/")
        folders.append(folder)
        stems.append(name.rpartition(".")[0] or name)
    originals = _originals(stems)
    edited = {original for original, stem in zip(originals, stems, strict=True) if original != stem}
    copies = [original if original in edited else "" for original in originals]
    yield from _proposal("copies of one photo, by their names", copies, Naming.RELATED)
    clips = [_first_match(_FRAME, name, 1) for name in originals]
    yield from _proposal("frames of one clip, by their names", clips, Naming.RELATED)
    levels = {folder: folder.split("/")[::-1] for folder in set(folders)}
    for level in range(max(map(len, levels.values()), default=0)):
        names = {folder: "".join(parts[level : level + 1]) for folder, parts in levels.items()}
        yield from _proposal("the images of one sub-folder", [names[f] for f in folders])
    what = "images whose names start alike"
    yield from _proposal(what, [_first_match(_SPECIMEN, name, 0) for name in originals])
    words = [_SEPARATOR.split(name, MAX_PREFIX_WORDS) for name in originals]
    for count in range(1, max(map(len, words), default=0)):
        yield from _proposal(what, ["_".join(w[:count]) if len(w) > count else "" for w in words])


def _originals(stems: list[str]) -> list[str]:
    """Each name without what an augmenting tool or a file manager added to it."""

    present = set(stems)

    def original(stem: str) -> str:
        stem = _first_match(_ROBOFLOW, stem, 1) or _first_match(_AUGMENTOR, stem, 1) or stem
        plain = _EDIT_AFTER.sub("", _EDIT_BEFORE.sub("", stem))
        # In black_rot_7, the words are a disease and not an edit.
        return plain if plain in present or _WORD_WITH_DIGIT.search(plain) else stem

    return [stem if stem.isalnum() else original(stem) for stem in stems]


def _first_match(pattern: re.Pattern[str], text: str, group: int) -> str:
    found = pattern.match(text) if group else pattern.search(text)
    return found[group] if found else ""


def _proposal(what: str, names: list[str], naming: Naming | None = None) -> Iterator[Proposal]:
    shared = [name for name, uses in collections.Counter(names).items() if name and uses > 1]
    if shared:
        numbers = {name: number for number, name in enumerate(shared)}
        keys = np.array([numbers.get(name, -1) for name in names])
        yield Proposal(what, keys, naming or _naming(shared))


def _naming(names: list[str]) -> Naming:
    def mostly(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.search(name)) for name in names) > len(names)

    if mostly(_SPECIMEN):
        return Naming.SPECIMENS
    forms = {_WORD_WITH_DIGIT.sub("#", name) for name in names}
    numbered = len(names) >= MIN_NUMBERED and 4 * len(forms) <= len(names)
    return Naming.NUMBERED if numbered and not mostly(_SUBSET) else Naming.WORDS
