"""A pretrained model's files and class names: from a folder, the hub's cache, or the hub."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from onchip.core.validation import convert
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, require
from onchip.runtime.notes import warn

WEIGHTS = "model.safetensors"
IMAGE_TOWER = "image_tower.safetensors"
"""`WEIGHTS` without a text tower. onchip writes it where the hub's cache would have those."""
TEXT_TOWER = "text_tower.safetensors"
"""The rest of `WEIGHTS`, which is downloaded only for words."""
ALIASES = {"mobile": "timm/mobilenetv4_conv_small.e2400_r224_in1k"}
PINNED = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    ALIASES["mobile"]: "331fb803779522b685cf942e15f914fb6741c1eb",
}
"""The commit of each model that onchip chooses or recommends, so that it cannot change."""
MAX_CONFIG_BYTES = 16 * 2**20

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FILE_SUFFIXES = {
    ".safetensors",
    ".h5",
    ".hdf5",
    ".keras",
    ".onnx",
    ".json",
    ".toml",
    ".pt",
    ".pth",
}
_PUBLISHERS = {"timm", "facebook", "google", "microsoft"}
_BY_HAND = (
    f"Give a folder that holds the model's config.json, {WEIGHTS} and, if it has one, "
    "preprocessor_config.json (--model FOLDER), or train without weights (--from-scratch)."
)


def hub_name(text: str) -> str:
    """The model that an alias such as `mobile` stands for; any other text as it is."""
    return text if text not in ALIASES or Path(text, "config.json").is_file() else ALIASES[text]


def is_pretrained(text: str) -> bool:
    """Whether `text` is a timm or transformers folder, an alias, or looks like a hub name."""
    if text in ALIASES:
        return not Path(text, "run.json").exists()
    with contextlib.suppress(OSError, RuntimeError):  # Not a path that this system can hold.
        path = Path(text).expanduser()
        if path.exists():
            return (path / "config.json").is_file() and not (path / "run.json").exists()
    if not _HUB_NAME.fullmatch(text) or Path(text).suffix.lower() in _FILE_SUFFIXES:
        return False
    # A mistyped path to a run should not be sent to the hub.
    owner = text.partition("/")[0]
    return owner in _PUBLISHERS or not (owner == "runs" or Path(owner).is_dir())


class HubUnreachable(InputError):
    """A file is not in the cache, and cannot be downloaded now."""


class ModelFiles:
    """The files of one model, all from one commit if it is on the hub.

    Args:
        name: A folder, a hub name or an alias.
        revision: The commit to use. By default the pinned one, or else that of the main branch.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        valid = revision is None or bool(_COMMIT.fullmatch(revision))
        require(valid, "The revision of the pretrained weights", revision, "a commit's hash")
        self._required = revision
        self.name = name = hub_name(name)
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder is None and not _HUB_NAME.fullmatch(name):
            raise InputError(
                f"{name} is neither a folder nor a hub name such as timm/resnet18.a1_in1k.",
                _BY_HAND,
            )

    @functools.cached_property
    def revision(self) -> str | None:
        """The commit that the files come from, or None for a folder."""
        if self._folder is not None:
            return None
        wanted = self._required or PINNED.get(self.name)
        try:
            return self._from_hub("config.json", wanted).parent.name
        except HubUnreachable:
            if self._required or not (other := self._cached(WEIGHTS, None)):
                raise
        warn(
            f"The hub is out of reach, so {self.name} is used at the cached revision "
            f"{other.parent.name}, and not at {wanted}."
        )
        return other.parent.name

    def is_cached(self) -> bool:
        """Whether a hub model's weights are on this machine."""
        return any(self._cached(WEIGHTS, commit) for commit in (PINNED.get(self.name), None))

    def file(self, name: str) -> Path:
        if self._folder is None:
            return self._from_hub(name, self.revision)
        name = WEIGHTS if name == TEXT_TOWER else name
        if not (self._folder / name).is_file():
            raise self._lacks(name)
        return self._folder / name

    def table(self, name: str) -> "Config":
        path = self.file(name)
        where = f"The {name} of {self.name}"
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{where} is larger than {MAX_CONFIG_BYTES >> 20} MB.", _BY_HAND)
        try:
            return Config(json.loads(path.read_bytes()), where)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not JSON ({error}).", "Download it again.") from None

    @contextlib.contextmanager
    def tensors(self, name: str = WEIGHTS) -> Iterator[Any]:
        import safetensors

        path = self.file(name)
        try:
            with safetensors.safe_open(path, "np") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{path} is damaged or is not a safetensors file ({error}).",
                "Download it again. In a git clone, run `git lfs pull`.",
            ) from None

    def unsupported(self, what: str, supported: str = "") -> InputError:
        return InputError(
            f"{self.name} has {what}, which onchip does not implement.",
            supported or "Choose a ResNet, Inception v3, MobileNet, EfficientNet, ConvNeXt or ViT.",
        )

    def _lacks(self, name: str) -> InputError:
        fix = _BY_HAND
        if name == WEIGHTS:
            fix = "Save the weights as one safetensors file; .bin and .pth files can run code."
        return InputError(f"{self.name} has no {name}.", fix)

    def _cached(self, name: str, commit: str | None) -> Path | None:
        """Follows the cache's documented layout, since the hub's client is slow to import."""
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        try:
            commit = commit or (cache / "refs" / "main").read_text().strip()
        except OSError:
            return None
        names = {WEIGHTS: (WEIGHTS, IMAGE_TOWER), TEXT_TOWER: (WEIGHTS, TEXT_TOWER)}.get(
            name, (name,)
        )
        return next(filter(Path.is_file, (cache / "snapshots" / commit / n for n in names)), None)

    def _from_hub(self, name: str, commit: str | None) -> Path:
        """A file at `commit`, or without one on the main branch."""
        if cached := self._cached(name, commit):
            return cached
        from huggingface_hub import errors, hf_hub_download

        from onchip.models.pretrained.download import download_weights

        has_text = name == WEIGHTS and "text_config" in self.table("config.json")
        tower = self.file("config.json").with_name(IMAGE_TOWER) if has_text else None
        try:
            if name == WEIGHTS:
                return download_weights(self.name, name, commit, tower)
            if name == TEXT_TOWER:
                tower = self.file("config.json").with_name(name)
                return download_weights(self.name, WEIGHTS, commit, tower, text=True)
            return Path(hf_hub_download(self.name, name, revision=commit))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is gated: its publisher must grant you access.",
                f"Accept its terms at https://huggingface.co/{self.name}, then run `hf auth login` "
                "or set HF_TOKEN.",
            ) from None
        except errors.RepositoryNotFoundError:
            cause = "it is not a folder, and the Hugging Face hub has no open model of that name"
        except errors.RevisionNotFoundError:
            cause = f"the Hugging Face hub no longer has its revision {commit}"
        except errors.LocalEntryNotFoundError:
            raise HubUnreachable(
                f"Cannot get {self.name}{f' at revision {commit}' if commit else ''}: there is no "
                "copy here, and the Hugging Face hub is out of reach or refuses it.",
                _BY_HAND,
            ) from None
        except errors.EntryNotFoundError:
            raise self._lacks(name) from None
        except Exception as error:  # Its HTTP library, and so its errors, differ between releases.
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"Cannot get {self.name}: {cause}.", _BY_HAND)


class Config:
    """A JSON table whose values are checked as they are read."""

    def __init__(self, table: object, where: str) -> None:
        self.values: dict[str, Any] = convert(dict[str, Any], table, where)
        self.where = where

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return convert(kind, self.values[key], f"{self.where}: {key}") if key in self else default

    def inner(self, key: str) -> "Config":
        return Config(self.values[key] if key in self else {}, f"{self.where}: {key}")


BACKGROUND = ImageClass("background", "background")
"""Output 0 of the TensorFlow models that have 1,001."""


@functools.cache
def imagenet_classes() -> tuple[ImageClass, ...]:
    """In the order of the outputs. The ids are unique; the names are not (crane, maillot)."""
    lines = (resources.files(__package__) / "imagenet.txt").read_text("utf-8").splitlines()
    return tuple(ImageClass(*line.split(" ", 1)) for line in lines if not line.startswith("#"))


def unnamed_classes(count: int) -> tuple[ImageClass, ...]:
    """timm names no classes when they are ImageNet's."""
    if count in (1000, 1001):
        return (BACKGROUND, *imagenet_classes())[-count:]
    return tuple(ImageClass.of(str(index)) for index in range(count))


def named_classes(labels: Sequence[str]) -> tuple[ImageClass, ...]:
    if len(labels) in (1000, 1001) and _are_imagenet(labels[-1000:]):
        return unnamed_classes(len(labels))
    wnids = {known.id: known for known in imagenet_classes()}
    classes = [wnids.get(label) or ImageClass.of(label) for label in labels]
    uses = collections.Counter(c.id for c in classes)
    return tuple(
        c if uses[c.id] == 1 else ImageClass(f"{c.id} ({index})", c.name)
        for index, c in enumerate(classes)
    )


def _are_imagenet(labels: Sequence[str]) -> bool:
    """Publishers list synonyms after a comma, and reword a few names to make them unique."""
    names = (label.partition(",")[0].replace("_", " ").strip().lower() for label in labels)
    pairs = zip(names, imagenet_classes(), strict=True)
    return sum(name == known.name.lower() for name, known in pairs) >= 980
