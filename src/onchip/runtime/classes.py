"""The names of the tasks, and a class of images."""

import dataclasses
import re
import unicodedata
from typing import Literal

TaskName = Literal["single", "multi", "number", "anomaly"]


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
