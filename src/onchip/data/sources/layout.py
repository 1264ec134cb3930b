"""What the names of files and folders say: which are images, splits, groups or system files."""

import re

from onchip.runtime import formats, video


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE_SUFFIXES = formats.SUFFIXES
# Pictures that cannot be read. Raw files would pass for TIFFs and give their tiny previews.
UNSUPPORTED_SUFFIXES = word_set("dng cr2 cr3 nef arw orf raf rw2 pef srw raw psd svg jxl pdf eps")
TEXT_SUFFIXES = word_set("csv tsv tab txt lst list")
SHEET_SUFFIXES = word_set("xlsx xlsm xlsb xls ods")
TABLE_SUFFIXES = TEXT_SUFFIXES | SHEET_SUFFIXES | word_set("json jsonl ndjson xml parquet")
ARRAY_SUFFIXES = word_set("npz npy h5 hdf5 hdf mat")
OTHER_SUFFIXES = (TABLE_SUFFIXES | ARRAY_SUFFIXES | video.SUFFIXES) | word_set(
    "lrv thm wav mp3 m4a xmp aae pp3 dop md cls "
    "yaml yml toml ini db log lnk url html htm py ipynb docx zip tar gz tgz"
)
SYSTEM_FILES = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "__pycache__", "@eadir", "icon\r"}
    | {"$recycle.bin", "system volume information", "lost+found", "dicomdir"}
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
# Folders of these names hold images, and say nothing about their class.
CONTAINER_WORDS = word_set(
    "image images img imgs photo photos picture pictures pics jpg jpeg png jpegimages data dataset"
)
# Folders of images that await their labels.
UNLABELLED = re.compile(
    r"unknown|un(label+ed|sorted|classified|categori[sz]ed|tagged|annotated|assigned)"
    r"|(no|without|needs?) ?(labels?|class|tags?)|not (yet )?(label+ed|sorted|classified)( yet)?"
    r"|to ?(do|label|sort|classify|annotate|be (label+ed|sorted|classified))"
)
SORTED_LIST = "sorted-by-onchip.txt"
"""`predict --sort` lists its copies in this file, as FOLDER/NAME."""
NAMED_FOR_LABELS = re.compile(r"label|annot|truth|solution", re.IGNORECASE)
WNID = re.compile(r"n[0-9]{8}(?![0-9A-Za-z])")
ARCHIVE = re.compile(r"\.(zip|tar|t[gx]z|tbz2?|tar\.(gz|bz2|xz))$", re.IGNORECASE)
IDX = re.compile(r"idx[134]|ubyte|\.idx(\.gz)?$", re.IGNORECASE)
_OTHER_DATA = re.compile(r"\.npz$|tfrec|-of-\d+|_batch(_\d+)?(\.bin)?$", re.IGNORECASE)
_WORD = "|".join(SPLIT_WORDS)
_PART = "part|batch|shard|fold|chunk"
_SPLIT_NAME = re.compile(
    rf"(?:(?:partial|seg|data|images?|imgs?|ilsvrc\d+_img)[ _-])?({_WORD})"
    rf"[ _-]?(?:set|data|dataset|images?|imgs?|split|dir|v?\d+|(?:{_PART})[ _-]?\d+)?"
)
_COUNTER = r"(?:[ _.-]*\(?\d+\)?|[ _-](?:[a-z]|one|two|three|four|five))(?:[ _-]?of[ _-]?\d+)?"
_GROUP = re.compile(
    rf"(?:.*[ _-])?(?:{_PART}|kfold|cv|subset|split|partition|vol|volume|archive|upload|download"
    rf"|export|folder|dir|{'|'.join(sorted(CONTAINER_WORDS))}|{_WORD}){_COUNTER}"
    rf"|\d+(?:st|nd|rd|th)?[ _-]?(?:{_PART})|\d{{3}}(?:apple|canon|nikon|media|gopro|msdcf|_pana)"
)
_OCCASION = re.compile(
    r"(?:.*[ _-])?(?:set|group|session|day|week|month|year|round|run|trip|visit|site|location|plot"
    r"|camera|cam|card|dis[ck]|drive|roll|plate|slide|video|clip|seq|sequence|scene|patient|subject"
    rf"|case|study|specimen|sample|user|source|task|job|hospital|cent(?:er|re)|lot|pack){_COUNTER}"
    r"|(?:19|20)\d\d(?:[ _.-]?[01]\d(?:[ _.-]?[0-3]\d.*)?)?"
)


def suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot else ""


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def words(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: `trainLabels_2` has train, labels and 2."""
    return re.findall(r"t10k|[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def other_words(name: str) -> list[str]:
    """The words of a name that are neither numbers nor splits."""
    return [word for word in words(name) if word.isalpha() and word not in SPLIT_WORDS]


def without_numbers(name: str) -> str:
    """What numbered names have in common."""
    return re.sub(r"\d+", "0", name)


def is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FILES


def is_data(name: str) -> bool:
    """Whether a file of this name holds images, in any format but an archive."""
    if suffix(name) in IMAGE_SUFFIXES:
        return True
    return bool(IDX.search(name) or _OTHER_DATA.search(name)) and not ARCHIVE.search(name)


def is_container(name: str) -> bool:
    """Whether a folder's name, such as `images` or `raw_data`, only says that it holds images."""
    return not CONTAINER_WORDS.isdisjoint(words(name)[-1:])


def is_unlabelled(name: str) -> bool:
    """Whether a folder's name, such as `unsorted` or `no_label`, says that it is not a class."""
    # `predict --sort` writes `unknown-2` if a class has the name. `unknown_7` may be a class.
    found = words(name.removesuffix("-2"))
    said = " ".join(word for word in found if word not in CONTAINER_WORDS)
    return bool(UNLABELLED.fullmatch(said))


def is_group(name: str) -> bool:
    """Whether a folder is a numbered part of the data, such as `batch_2` or `images_003`."""
    return bool(_GROUP.fullmatch(name.lower()))


def may_be_group(name: str) -> bool:
    """Also true of `day_3`, `site1` and `2024-05`, which are classes if nothing else is."""
    return is_group(name) or bool(_OCCASION.fullmatch(name.lower()))


def split_named(name: str) -> str | None:
    """The split that a folder of this name holds, if any."""
    found = _SPLIT_NAME.fullmatch(name.lower())
    return SPLIT_WORDS[found[1]] if found else None


def splits_mentioned(name: str) -> set[str]:
    """The splits that are words of a longer name, such as `train_val_list.txt`."""
    spaced = re.sub(r"(?i)(?<![a-z])(train|val|test)(val|test|list|set|labels)", r"\1 \2", name)
    return {SPLIT_WORDS[word] for word in words(spaced) if word in SPLIT_WORDS}


def split_mentioned(name: str) -> str | None:
    """The one split that is a word of a longer name, such as `flowers_train_00001.tfrecord`."""
    splits = splits_mentioned(name)
    return splits.pop() if len(splits) == 1 else None


def split_of_path(parts: tuple[str, ...]) -> str | None:
    """The split of the first folder that is named after one."""
    return next(filter(None, map(split_named, parts)), None)


def split_of_file(parts: tuple[str, ...], name: str) -> str | None:
    """The split of a file of many images that has this `name` and lies in the folder `parts`."""
    return split_mentioned(name) or split_of_path(parts)
