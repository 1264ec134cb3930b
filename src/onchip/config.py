"""`TrainConfig`: every setting of `train`, checked when it is built."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from onchip.core.validation import convert, from_dict, to_dict
from onchip.recipes import load
from onchip.recipes.recipe import Recipe
from onchip.runs.record import RunRecord
from onchip.runtime.classes import TaskName
from onchip.runtime.errors import InputError, require

PathLike = str | os.PathLike[str]

IN_MEMORY = "(given in Python)"
"""What `run.json` holds in place of an argument that was a Python object."""
CUSTOM_RECIPE = "custom"
"""The name of a recipe that was given as a dict."""
MAX_MINUTES = 100_000


def _recorded(stored_type: Any = None) -> Any:
    """A setting that decides what is learnt. `run.json` stores it, and a resume must agree.

    `stored_type` is its type in `run.json`, if that is not its annotation.
    """
    return dataclasses.field(default=None, metadata={"recorded": stored_type})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The arguments of `onchip.train`, which documents them. None means not given."""

    data: Any = None
    more_data: Sequence[Any] = ()
    classes: Any = None
    strict: bool = False
    cache: PathLike | None = None

    recipe: Any = _recorded(str | None)
    model: Any = _recorded(str | None)
    pixels: str | None = _recorded()
    model_classes: Any = _recorded(str | None)
    model_config: str | None = _recorded()
    from_scratch: bool | None = _recorded()
    fine_tune: bool | None = _recorded()
    augment: Any = _recorded(str | None)
    val: Any = _recorded(float | str | None)
    group_by: str | None = _recorded()
    epochs: float | None = _recorded()
    max_steps: int | None = _recorded()
    batch_size: int | None = _recorded()
    image_size: int | None = _recorded()
    lr: float | None = _recorded()
    seed: int | None = _recorded()
    loss: Callable[..., Any] | None = _recorded(str | None)
    task: TaskName | None = _recorded()
    label: str | None = _recorded()
    encoding: str | None = _recorded()
    bands: Any = _recorded(str | None)
    drop_classes: bool | None = _recorded()
    fixes: str | None = _recorded()
    teacher: str | None = _recorded()
    unlabelled: Any = _recorded(str | None)
    minutes: float | None = _recorded()
    max_error: float | None = _recorded()
    max_missed: Any = _recorded(dict[str, float] | None)

    # The rest may change from one stretch of a run to the next.
    out: PathLike | None = None
    resume: bool = False
    checkpoint_every: float = 60.0
    device: str = "auto"
    devices: int | None = None
    precision: str = "auto"
    accumulate: int = 1
    coordinator: str | None = None
    hosts: int | None = None
    host_index: int | None = None
    price: float | None = None
    instance: str | None = None
    spot: bool = False
    profile: bool = False
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self._set("from_scratch", self.from_scratch or None)
        self._set("drop_classes", self.drop_classes or None)
        if isinstance(self.augment, list | tuple):
            words = convert(list[str], self.augment, "train: augment")
            self._set("augment", ",".join(words) or "none")
        if isinstance(self.bands, list | tuple):
            self._set("bands", ",".join(map(str, self.bands)))
        self._set("max_missed", _rates(self.max_missed))
        for name, stored_type in _RECORDED.items():
            plain = _plain(getattr(self, name))
            if plain is not IN_MEMORY:
                self._set(name, convert(stored_type, plain, f"train: {name}"))
            elif name not in _MAY_BE_OBJECTS:
                convert(stored_type, getattr(self, name), f"train: {name}")
        self._set("max_missed", _rates(self.max_missed))
        rates = [("--max-missed", rate) for rate in (self.max_missed or {}).values()]
        for flag, rate in [("--max-error", self.max_error), *rates]:
            require(
                rate is None or 1e-6 <= rate < 1,
                flag,
                rate,
                "a share between 0 and 1, such as 0.02",
            )
        augment, loss = self.augment, self.loss
        kinds = "names such as 'flip,rotate', a list of them, or a function"
        require(callable(augment) or isinstance(augment, str | None), "augment", augment, kinds)
        require(callable(loss) or loss is None, "loss", loss, "a function of (logits, labels)")
        if self.max_steps is not None:
            require(self.max_steps >= 1, "--max-steps", self.max_steps, "at least 1")
        if isinstance(self.val, float):
            require(0 < self.val < 1, "--val", self.val, "a path, or a fraction between 0 and 1")
        if self.minutes is not None:
            require(
                0 < self.minutes <= MAX_MINUTES,
                "--minutes",
                self.minutes,
                f"above 0, up to {MAX_MINUTES:,}",
            )
        self._refuse_contradictions()
        require(self.accumulate >= 1, "--accumulate", self.accumulate, "at least 1")
        every = self.checkpoint_every
        require(every >= 0, "--checkpoint-every", every, "at least 0")
        if self.recipe is not None:
            load.load(self.recipe)  # A mistake in it should not cost a download first.

    def _refuse_contradictions(self) -> None:
        if self.minutes is not None and self.epochs is not None:
            raise InputError("--minutes and --epochs both set the run's length.", "Give only one.")
        if self.unlabelled is not None and self.teacher is None and not self.resume:
            raise InputError(
                "Only a teacher can label the --unlabelled images.", "Add --teacher RUN."
            )
        if self.teacher is not None and self.loss is not None:
            raise InputError("A distillation has a loss of its own.", "Give teacher= or loss=.")

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings that decide what is learnt, as `run.json` stores them."""
        return {name: _plain(getattr(self, name)) for name in (*_RECORDED, "classes")}

    @property
    def has_limits(self) -> bool:
        return self.max_error is not None or bool(self.max_missed)

    @property
    def model_name(self) -> str | None:
        """`model` if it is a name or a path, and `IN_MEMORY` if it is an object."""
        name: str | None = _plain(self.model)
        return name

    @property
    def recipe_name(self) -> str | None:
        return CUSTOM_RECIPE if isinstance(self.recipe, Mapping) else self.recipe

    @property
    def recipe_file(self) -> dict[str, Any] | None:
        """The content of the user's own recipe. None for a built-in recipe."""
        is_own = self.recipe not in (None, *load.names())
        return load.table(self.recipe) if is_own else None

    def resuming(self, record: RunRecord) -> "TrainConfig":
        """Fill in the settings that a run was started with.

        Args:
            record: The record of the run to resume.

        Returns:
            A config whose recorded settings are the run's.

        Raises:
            InputError: If a setting that is given now differs from the run's.
        """
        stored = {
            name: convert(stored_type, record["arguments"].get(name), f"run.json: {name}")
            for name, stored_type in _RECORDED.items()
        }
        if changes := list(self._changes(stored, record)):
            raise InputError(
                f"Cannot resume with other settings: {'; '.join(changes)}.",
                "Repeat the first command, or choose a new --out. "
                "To train a finished run further, give it as --model.",
            )
        missing = {name: value for name, value in stored.items() if getattr(self, name) is None}
        missing.pop("recipe", None)  # The record holds the whole recipe, and its file may be gone.
        for name in ("loss", "augment", "val", "unlabelled"):
            if missing.get(name) == IN_MEMORY:
                del missing[name]
                if record["status"] != "finished":
                    raise InputError(
                        f"This run was given a Python object as {name}=, which is not stored.",
                        f"Resume it from Python, and pass the same {name}= again.",
                    )
        return dataclasses.replace(self, **missing)

    def _changes(self, stored: dict[str, Any], record: RunRecord) -> Iterator[str]:
        before = stored | {"recipe": record["recipe"], "seed": record["settings"]["seed"]}
        for name, now in (self.arguments | {"recipe": self.recipe_name}).items():
            if now is None or name == "classes":  # The names themselves are compared later.
                continue
            if name in _PATHS and isinstance(now, str) and isinstance(before[name], str):
                continue  # Like DATA, it may have moved. A fingerprint covers its content.
            if name == "recipe" and record["recipe_file"] and self.recipe_file:
                was = from_dict(Recipe, record["recipe_file"], "run.json: recipe_file")
                found = _differences(to_dict(was), to_dict(load.load(self.recipe)), "")
                where = "the recipe" if isinstance(self.recipe, Mapping) else now
                yield from (f"in {where}, {change}" for change in found)
            else:
                yield from _differences(before[name], now, f"--{name.replace('_', '-')}")


_RECORDED = {
    field.name: field.metadata["recorded"] or get_type_hints(TrainConfig)[field.name]
    for field in dataclasses.fields(TrainConfig)
    if "recorded" in field.metadata
}
_MAY_BE_OBJECTS = ("recipe", "model", "model_classes", "augment", "val", "loss", "unlabelled")
_PATHS = ("val", "fixes", "teacher", "unlabelled")


class _Rates(dict[str, Any]):
    """Unlike other tables among the settings, it is stored."""


def _rates(given: Any) -> _Rates | None:
    """`max_missed` from a mapping, or from one or more texts of CLASS=RATE."""
    if not given or isinstance(given, Mapping):
        return _Rates({str(name): _plain(rate) for name, rate in given.items()}) if given else None
    rates = _Rates()
    for text in given if isinstance(given, list | tuple) else [given]:
        name, _, rate = str(text).rpartition("=")
        require(
            bool(name and re.fullmatch(r"[0-9]*\.?[0-9]+(e-[0-9])?", rate.strip())),
            "--max-missed",
            text,
            "CLASS=RATE, such as defect=0.02",
        )
        rates[name] = float(rate)
    return rates


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it."""
    if isinstance(value, _Rates):
        return dict(value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return IN_MEMORY


def _differences(before: Any, now: Any, name: str) -> Iterator[str]:
    if before == now:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _differences(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for position, pair in enumerate(zip(before, now, strict=True), start=1):
            yield from _differences(*pair, f"{name}[{position}]")
    else:
        was, has = ("not given" if value is None else value for value in (before, now))
        yield f"{name} was {was} and is now {has}"
