"""Value types that data, models and recipes share: classes, preprocessing and augmentation."""

import dataclasses
import re
import unicodedata
from typing import Literal

from onchip.core.errors import InputError, suggest
from onchip.core.validation import require

TaskName = Literal["single", "multi", "number"]


@dataclasses.dataclass(frozen=True)
class ImageClass:
    """Data and models are matched on `id`, which is unique; `name` is what people read."""

    id: str
    name: str

    @classmethod
    def of(cls, id: str, name: str | None = None) -> "ImageClass":
        id = unicodedata.normalize("NFC", id)
        return cls(id, unicodedata.normalize("NFC", name) if name else id)


def natural_key(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"([0-9]{1,30})", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


MAX_SIDE = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocess:
    """The host fits a picture to `shape` as uint8; the device computes (pixel - mean) / std."""

    height: int
    width: int
    channels: Literal[1, 3]
    fit: Literal["squash", "crop"] = "squash"
    """`squash` ignores the aspect ratio. `crop` keeps it, and takes the centre."""
    crop_fraction: float = 1.0
    """The picture is resized to size / crop_fraction, and the centre of that is kept."""
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    """On the scale of 0 to 255, like `std`: one value, or one a channel."""
    std: tuple[float, ...] = (255.0,)

    def __post_init__(self) -> None:
        for side in (self.height, self.width):
            require(1 <= side <= MAX_SIDE, "the image size", side, f"from 1 to {MAX_SIDE}")
        require(0.1 <= self.crop_fraction <= 1, "crop_fraction", self.crop_fraction, "0.1 to 1")
        for name, values in (("mean", self.mean), ("std", self.std)):
            require(len(values) in (1, self.channels), name, values, "one value, or one a channel")
        require(min(self.std) > 0, "std", self.std, "above 0")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


CHOICES = ("none", "upright", "flip", "vflip", "turn", "rotate")
USUAL_ROTATION = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Everything is off by default."""

    flip: bool = False
    """Mirror left to right, half of the time."""
    vertical_flip: bool = False
    quarter_turns: bool = False
    """Turn by 0, 90, 180 or 270 degrees; by 0 or 180 when the input is not square."""
    rotate: float = 0.0
    """Degrees either way. Like `shear` and `zoom`, it fills gaps with the nearest edge pixel."""
    shear: float = 0.0
    """Degrees either way."""
    zoom: float = 0.0
    """Each axis shows from 1 - zoom to 1 + zoom of the picture, drawn apart as in Keras."""
    shift: int = 0
    """Whole pixels either way, into a mirror image of the picture."""
    crop_area: tuple[float, float] | None = None
    """Take a random crop whose share of the whole picture lies in this range."""
    crop_aspect: tuple[float, float] = (3 / 4, 4 / 3)
    """How far a crop's proportions may differ from the input's."""
    brightness: float = 0.0
    """Add or take away up to this share of white."""
    contrast: float = 0.0
    """Scale by a factor from 1 - contrast to 1 + contrast, and likewise `saturation`."""
    saturation: float = 0.0
    hue: float = 0.0
    """Turn the colour wheel by up to this share of a full turn, either way."""
    erase: float = 0.0
    """In half of the pictures, blank a rectangle with this share of their height and width."""

    def __post_init__(self) -> None:
        limits = {"rotate": 180, "shear": 60, "zoom": 0.9, "shift": 4096, "hue": 0.5}
        limits |= {"brightness": 1, "contrast": 1, "saturation": 1, "erase": 0.9}
        for name, limit in limits.items():
            value = getattr(self, name)
            require(0 <= value <= limit, name, value, f"from 0 to {limit}")
        low, high = self.crop_area or (1, 1)
        require(0 < low <= high <= 1, "crop_area", self.crop_area, "[low, high] within 0 to 1")
        low, high = self.crop_aspect
        require(0 < low <= high, "crop_aspect", self.crop_aspect, "[low, high] above 0")

    def with_choice(self, text: str) -> "Augmentation":
        """The flips and rotations that `--augment` names, in place of these.

        The other changes stay, unless the choice is `none`. `upright` asks for them alone.
        """
        words = set(re.split(r"[\s,+]+", text.strip(" ,").lower()))
        if unknown := sorted(words - set(CHOICES)):
            raise InputError(f"--augment cannot be {unknown[0]!r}.", suggest(unknown[0], CHOICES))
        if len(words) > 1 and words & {"none", "upright"}:
            raise InputError(
                f"--augment {text!r} contradicts itself.", "Give `none` or `upright` alone."
            )
        if "none" in words:
            return Augmentation()
        return dataclasses.replace(
            self,
            flip="flip" in words,
            vertical_flip="vflip" in words,
            quarter_turns="turn" in words,
            rotate=(self.rotate or USUAL_ROTATION) if "rotate" in words else 0.0,
        )
