"""What the names of files and folders say: which are images, splits, or only clutter."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE_SUFFIXES = _words(
    "jpg jpeg jpe jfif pjpeg mpo png apng gif bmp dib tif tiff webp avif heic heif hif "
    "ppm pgm pbm pnm jp2 j2k dcm dicom"
)
# Pictures that cannot be read. Raw files would pass for TIFFs and give their tiny previews.
UNSUPPORTED_SUFFIXES = _words("dng cr2 cr3 nef arw orf raf rw2 pef srw raw psd svg jxl pdf eps")
OTHER_SUFFIXES = _words(
    "mov mp4 m4v avi mkv webm 3gp mts lrv thm wav mp3 m4a xmp aae pp3 dop json xml txt md csv tsv "
    "yaml yml toml ini db log lnk url html htm py ipynb xlsx docx mat npy npz zip tar gz tgz"
)
CLUTTER = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "__pycache__", "@eadir", "icon\r"}
    | {"$recycle.bin", "system volume information", "lost+found", "dicomdir"}
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
WNID = re.compile(r"n[0-9]{8}(?![0-9A-Za-z])")
ARCHIVE = re.compile(r"\.(zip|tar|t[gx]z|tbz2?|tar\.(gz|bz2|xz))$", re.IGNORECASE)
IDX = re.compile(r"idx[134]|ubyte|\.idx(\.gz)?$", re.IGNORECASE)
_OTHER_DATA = re.compile(r"\.npz$|tfrec|-of-\d+|_batch(_\d+)?(\.bin)?$", re.IGNORECASE)
_WORD = "|".join(SPLIT_WORDS)
_SPLIT_NAME = re.compile(
    rf"(?:(?:seg|data|images?|imgs?|ilsvrc\d+_img)[ _-])?({_WORD})"
    r"[ _-]?(?:set|data|dataset|images?|imgs?|split|dir|v?\d+)?"
)


def suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot else ""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def is_data(name: str) -> bool:
    """Whether a file of this name holds images, in any format but an archive."""
    if suffix(name) in IMAGE_SUFFIXES:
        return True
    return bool(IDX.search(name) or _OTHER_DATA.search(name)) and not ARCHIVE.search(name)


def split_named(name: str) -> str | None:
    """The split that a folder of this name holds, if any."""
    found = _SPLIT_NAME.fullmatch(name.lower())
    return SPLIT_WORDS[found[1]] if found else None


def split_mentioned(name: str) -> str | None:
    """The one split that is a word of a longer name, such as `flowers_train_00001.tfrecord`."""
    splits = {SPLIT_WORDS.get(word) for word in re.findall("t10k|[a-z]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None
