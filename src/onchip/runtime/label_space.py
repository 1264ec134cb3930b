"""What a model predicts for an image: how labels are held, written and read, and answered."""

import abc
import collections
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from .classes import ImageClass, TaskName
from .errors import InputError, suggest
from .labels import UNLABELLED, has_label

Answer = Mapping[str, Any]
"""What a model says of one image, in JSON's types."""

NO_LABEL = "no label"
ANOMALY = ImageClass.of("anomaly")
NEVER = 2.0
"""A limit that no probability reaches."""
MAX_QUANTILES = 10
MAX_NUMBER = float(np.finfo(np.float32).max)
# A comma is a decimal one unless it could separate thousands.
_NUMBER = re.compile(
    r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?"
    r"|(?![1-9][0-9]{0,2},[0-9]{3}\Z)[0-9]+,[0-9]+)"
)


@dataclasses.dataclass(frozen=True)
class LabelSpace(abc.ABC):
    """The labels of a data set or a model. There is a subclass for each task.

    `labels` is always an array with a row for each image, and `label` one such row. A data set's
    space has only `classes`; the other fields are a model's, and `ModelCard` describes them.
    """

    classes: tuple[ImageClass, ...]
    temperature: float = 1.0
    thresholds: tuple[float, ...] | None = None
    value_mean: float = 0.0
    value_std: float = 1.0
    refer_below: float | None = None
    refer_from: tuple[float, ...] | None = None

    task: ClassVar[TaskName]
    has_classes: ClassVar[bool] = True
    """False if `classes` only names a quantity."""
    exclusive: ClassVar[bool] = False
    """Whether each image is of exactly one class."""
    noun: ClassVar[str]
    """What an image has, for messages such as "all images have the same value"."""
    columns: ClassVar[tuple[str, ...]]
    """The keys of an answer and of its `truth` that a CSV file shows."""
    activation: ClassVar[str]
    """The function in `activate`, by Keras's name for it."""

    @staticmethod
    def of(task: TaskName, classes: Any = (), **fields: Any) -> "LabelSpace":
        """The space of `task` with a sequence of `classes`, and any other `fields` by name."""
        return _SPACES[task](tuple(classes), **fields)

    @functools.cached_property
    def names(self) -> list[str]:
        """Names that tell the classes apart. ImageNet has two cranes."""
        uses = collections.Counter(c.name for c in self.classes)
        return [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in self.classes]

    # Arrays of labels

    @abc.abstractmethod
    def missing(self, count: int) -> np.ndarray:
        """The labels of `count` unlabelled images."""

    @abc.abstractmethod
    def counts(self, labels: np.ndarray) -> np.ndarray:
        """How many of `labels` have each class; for a number, how many have a value."""

    @abc.abstractmethod
    def relabel(self, labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Another space's `labels` in this one: class `i` goes to `positions[i]`, unless -1."""

    @abc.abstractmethod
    def strata(self, labels: np.ndarray, share: float) -> np.ndarray:
        """For each of `labels`, a number from 0 that a split of this `share` should balance."""

    def fold_strata(self, labels: np.ndarray, folds: int) -> np.ndarray:
        """Like `strata`, for dividing `labels` among this many `folds`."""
        return self.strata(labels, 1 / folds)

    def summary(self, labels: np.ndarray) -> dict[str, Any]:
        """What `check` reports of a split's `labels` beside the counts, by its JSON key."""
        return {}

    def scale_of(self, labels: np.ndarray) -> dict[str, Any]:
        """The fields that a model takes from its training `labels`."""
        return {}

    # One label as text

    @abc.abstractmethod
    def format(self, label: Any) -> str:
        """`label` as a fixes file holds it: a class, classes joined by `;`, or a number."""

    def text(self, label: Any) -> str:
        """Like `format`, but empty if `label` is missing."""
        return self.format(label) if has_label(np.asarray(label)[None])[0] else ""

    def new_names(self, text: str) -> list[str]:
        """The classes that the label `text` names and this space lacks."""
        return []

    def value(self, label: Any) -> Any:
        """`label` in JSON's types."""
        return self.format(label)

    def phrase(self, label: Any) -> str:
        """`label` for a message or a caption."""
        return self.format(label)

    @abc.abstractmethod
    def parse(self, text: str, where: str) -> Any:
        """The label that `text` stands for. `where` starts the message if it stands for none."""

    def means(self, text: str, label: Any) -> bool:
        """Whether `text` stands for `label`."""
        if not has_label(np.asarray(label)[None])[0]:
            return not text
        try:
            return self._same(self.parse(text, ""), label, text)
        except InputError:
            return False

    # Answers

    @abc.abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """(images, outputs) of `logits` as calibrated probabilities, or in the user's units."""

    @abc.abstractmethod
    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        """An answer for each row of `logits`, which lists the `top` likeliest classes."""

    @abc.abstractmethod
    def truth(self, answer: Answer, label: Any) -> dict[str, Any]:
        """`truth` and `correct` for `answer`, given the image's `label`, which may be missing."""

    @abc.abstractmethod
    def same_decision(self, one: Answer, other: Answer) -> bool:
        """Whether two answers differ only in their confidences."""

    @abc.abstractmethod
    def describe(self, answer: Answer) -> str:
        """`answer` in a few words."""

    @abc.abstractmethod
    def folders(self, answer: Answer) -> list[str]:
        """The folders that `--sort` copies an image with this `answer` into, as users' text."""

    def cells(self, answer: Answer) -> list[Any]:
        """The values of `answer` for `columns`. Those that it lacks are None."""
        values = (answer.get(column) for column in self.columns)
        return [";".join(map(str, v)) if isinstance(v, list) else v for v in values]

    @property
    def decimals(self) -> int | None:
        """For a number, how many decimals of an answer are worth showing."""
        return None

    def direction(self, logits: np.ndarray) -> np.ndarray:
        """For each row of `logits`, the weights of the sum of them that its heat map explains."""
        return np.ones_like(logits)

    # Referrals. `probabilities` may be a traced array, so that exports run this code too.

    @property
    def refers(self) -> bool:
        """Whether the model has a rule for leaving answers to a person."""
        return self.refer_below is not None

    def chosen(self, probabilities: Any) -> Any:
        """A mask of the classes in each answer."""
        return probabilities >= probabilities.max(-1, keepdims=True)

    def certainty(self, probabilities: Any) -> Any:
        """For each answer, a number up to 1 that is the higher the likelier it is right."""
        return probabilities.max(-1)

    def referred(self, probabilities: Any) -> Any:
        """Which answers are too doubtful, or may miss a class that must not be missed."""
        limits = np.array(self.refer_from or (NEVER,) * len(self.classes), np.float32)
        others = probabilities.__array_namespace__().where(
            self.chosen(probabilities), -1.0, probabilities
        )
        doubtful = self.certainty(probabilities) < (self.refer_below or 0.0)
        return doubtful | ((others - limits).max(-1) >= 0)

    # Exports, which compute `activate` themselves, in float32

    @property
    def output_name(self) -> str:
        """The name of an export's main output."""
        return "probabilities"

    @property
    def offset(self) -> float:
        """What must be added to that output to get what `activate` gives."""
        return 0.0

    @abc.abstractmethod
    def logits_of(self, outputs: np.ndarray) -> np.ndarray:
        """Logits for which an export gives these `outputs`."""

    def metadata(self) -> dict[str, Any]:
        """What an export stores beside the classes, in JSON's types."""
        rule = {"refer_below": self.refer_below, "refer_from": self.refer_from}
        return rule if self.refers else {}

    def _same(self, parsed: Any, label: Any, text: str) -> bool:
        return bool(np.array_equal(parsed, label))

    def _ranked(self, probabilities: np.ndarray, count: int) -> dict[str, Any]:
        """An answer's `top` and `probabilities`."""
        classes = self.classes
        top = [
            {"label": classes[i].name, "id": classes[i].id, "confidence": float(probabilities[i])}
            for i in np.argsort(-probabilities, kind="stable")[:count].tolist()
        ]
        return {
            "top": top,
            "probabilities": dict(zip(self.names, probabilities.tolist(), strict=True)),
        }

    @functools.cached_property
    def _spellings(self) -> tuple[dict[str, int], dict[str, int]]:
        """Positions by exact name or id, and by name in any case where that is unambiguous."""
        names = [comparable(name) for name in self.names]
        uses = collections.Counter(name.casefold() for name in names)
        exact = {comparable(c.id): i for i, c in enumerate(self.classes)}
        exact |= {name: i for i, name in enumerate(names)}
        return exact, {n.casefold(): i for i, n in enumerate(names) if uses[n.casefold()] == 1}

    def find(self, name: str) -> int | None:
        """The position of the class with this `name` or id, if there is one."""
        (exact, any_case), name = self._spellings, comparable(name)
        return exact.get(name, any_case.get(name.casefold()))

    def _position(self, name: str, where: str) -> int:
        if (position := self.find(name)) is None:
            raise InputError(
                f"{where} has the label {name!r}, which is not a class of the data.",
                suggest(name, self.names) if self.classes else "Give the name of a class.",
            )
        return position


class SingleLabelSpace(LabelSpace):
    """One class an image. Labels are int32 (images,): a position in `classes`, or -1 for none."""

    task: ClassVar[TaskName] = "single"
    noun, activation, exclusive = "class", "softmax", True
    columns: ClassVar[tuple[str, ...]] = ("label", "confidence", "id", "truth", "correct")

    def missing(self, count: int) -> np.ndarray:
        return np.full(count, UNLABELLED, np.int32)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels[labels >= 0], minlength=len(self.classes))

    def relabel(self, labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.concatenate([positions, [UNLABELLED]]).astype(np.int32)[labels]

    def strata(self, labels: np.ndarray, share: float) -> np.ndarray:
        return labels

    def format(self, label: Any) -> str:
        return self.names[label]

    def new_names(self, text: str) -> list[str]:
        return [comparable(text)] if comparable(text) and self.find(text) is None else []

    def parse(self, text: str, where: str) -> int:
        return self._position(text, where)

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits / self.temperature))

    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        ranked = (self._ranked(row, top) for row in self.activate(logits))
        return [classes["top"][0] | classes for classes in ranked]

    def truth(self, answer: Answer, label: Any) -> dict[str, Any]:
        if label < 0:
            return {"truth": None, "correct": None}
        true = self.classes[label]
        return {"truth": true.name, "correct": true.id == answer["id"]}

    def same_decision(self, one: Answer, other: Answer) -> bool:
        return one["id"] == other["id"]

    def describe(self, answer: Answer) -> str:
        return f"{answer['label']} {answer['confidence']:.0%}"

    def folders(self, answer: Answer) -> list[str]:
        return [answer["label"]]

    def direction(self, logits: np.ndarray) -> np.ndarray:
        # Raising all logits alike changes no answer, so a class is measured against the others.
        return np.eye(logits.shape[1], dtype=np.float32)[logits.argmax(-1)] - 1 / logits.shape[1]

    def logits_of(self, outputs: np.ndarray) -> np.ndarray:
        logs = _log(outputs)
        return (logs - logs.mean(-1, keepdims=True)) * self.temperature


class AnomalySpace(SingleLabelSpace):
    """The good class and `ANOMALY`. An image is an anomaly if its score is above 1.

    The logits differ by `STEEPNESS` times the score's logarithm.
    """

    task = "anomaly"
    columns = ("label", "confidence", "id", "truth", "correct", "score")
    STEEPNESS = 10.0

    def scores(self, logits: Any) -> Any:
        """The score of each row of `logits`, which may be a traced array."""
        return logits.__array_namespace__().exp((logits[:, 1] - logits[:, 0]) / self.STEEPNESS)

    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        pairs = zip(super().answers(logits, top), self.scores(logits).tolist(), strict=True)
        return [{**answer, "score": score} for answer, score in pairs]

    def describe(self, answer: Answer) -> str:
        return f"{answer['label']}, score {answer['score']:.2f}"

    def metadata(self) -> dict[str, Any]:
        return {"task": self.task}


class MultiLabelSpace(LabelSpace):
    """Any number of classes an image, none included.

    Labels are int8 (images, classes) of 0 and 1, with a row of -1 for an unlabelled image.
    """

    task, noun, activation = "multi", "labels", "sigmoid"
    columns = ("labels", "confidences", "truth", "correct")

    @property
    def cutoffs(self) -> np.ndarray:
        """`thresholds`, or 0.5 for each class if there are none."""
        return np.array(self.thresholds or (0.5,) * len(self.classes), np.float32)

    def missing(self, count: int) -> np.ndarray:
        return np.full((count, len(self.classes)), UNLABELLED, np.int8)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return (labels == 1).sum(axis=0)

    def relabel(self, labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
        moved = np.zeros((len(labels), len(self.classes)), np.int8)
        for old in np.flatnonzero(positions >= 0):
            moved[:, positions[old]] |= labels[:, old]
        moved[~has_label(labels)] = UNLABELLED
        return moved

    def strata(self, labels: np.ndarray, share: float) -> np.ndarray:
        return np.zeros(len(labels), np.int32)  # A split balances each class by itself.

    def fold_strata(self, labels: np.ndarray, folds: int) -> np.ndarray:
        """By each image's rarest class."""
        counts = np.where(labels == 1, self.counts(labels).astype(np.int32), len(labels) + 1)
        return np.where((labels == 1).any(1), counts.argmin(1) + 1, 0)

    def summary(self, labels: np.ndarray) -> dict[str, Any]:
        return {"without_labels": int((~labels.any(axis=1)).sum())}

    def format(self, label: Any) -> str:
        return ";".join(self.value(label))

    def value(self, label: Any) -> list[str]:
        return [self.names[position] for position in np.flatnonzero(label)]

    def phrase(self, label: Any) -> str:
        return ", ".join(self.value(label)) or NO_LABEL

    def new_names(self, text: str) -> list[str]:
        return [comparable(name) for name in self._split(text) if self.find(name) is None]

    def parse(self, text: str, where: str) -> np.ndarray:
        label = np.zeros(len(self.classes), np.int8)
        label[[self._position(name, where) for name in self._split(text)]] = 1
        return label

    def _split(self, text: str) -> Iterator[str]:
        pieces = text.split(";")
        while pieces:
            # A class's own name may hold the separator.
            lengths = range(len(pieces), 1, -1)
            count = next((n for n in lengths if self.find(";".join(pieces[:n])) is not None), 1)
            name, pieces = ";".join(pieces[:count]), pieces[count:]
            if comparable(name):
                yield name

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits / self.temperature)

    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        answers: list[Answer] = []
        cutoffs = self.cutoffs
        for row in self.activate(logits):
            chosen = sorted(np.flatnonzero(row >= cutoffs), key=lambda i: -row[i])
            answers.append(
                {
                    "labels": [self.classes[i].name for i in chosen],
                    "confidences": row[chosen].tolist(),
                    **self._ranked(row, top),
                }
            )
        return answers

    def truth(self, answer: Answer, label: Any) -> dict[str, Any]:
        if label[0] < 0:
            return {"truth": None, "correct": None}
        names = [self.classes[i].name for i in np.flatnonzero(label)]
        return {"truth": names, "correct": set(names) == set(answer["labels"])}

    def same_decision(self, one: Answer, other: Answer) -> bool:
        return set(one["labels"]) == set(other["labels"])

    def describe(self, answer: Answer) -> str:
        pairs = zip(answer["labels"], answer["confidences"], strict=True)
        return ", ".join(f"{name} {confidence:.0%}" for name, confidence in pairs) or NO_LABEL

    def folders(self, answer: Answer) -> list[str]:
        return answer["labels"] or [NO_LABEL]

    def direction(self, logits: np.ndarray) -> np.ndarray:
        """The labels that apply, or else the likeliest."""
        chosen = self.chosen(self.activate(logits))
        likeliest = logits == logits.max(-1, keepdims=True)
        return np.where(chosen.any(-1, keepdims=True), chosen, likeliest).astype(np.float32)

    def chosen(self, probabilities: Any) -> Any:
        return probabilities >= self.cutoffs

    def certainty(self, probabilities: Any) -> Any:
        """Of the label that is nearest its threshold, the share of the way from there to 0 or 1."""
        cutoffs = self.cutoffs.clip(1e-6, 1 - 1e-6)
        above, below = (probabilities - cutoffs) / (1 - cutoffs), 1 - probabilities / cutoffs
        return probabilities.__array_namespace__().maximum(above, below).min(-1)

    def logits_of(self, outputs: np.ndarray) -> np.ndarray:
        outputs = outputs.astype(np.float64)
        return (_log(outputs) - _log(np.maximum(1 - outputs, 3e-8))) * self.temperature

    def metadata(self) -> dict[str, Any]:
        thresholds = self.thresholds or [0.5] * len(self.classes)
        return {"task": self.task, "thresholds": thresholds} | super().metadata()


class NumberSpace(LabelSpace):
    """One number an image. Labels are float64 (images,), with NaN for an unlabelled image.

    A network predicts it in standard deviations from the training mean.
    """

    task, noun, activation, has_classes = "number", "value", "linear", False
    columns = ("value", "truth", "error")

    def missing(self, count: int) -> np.ndarray:
        return np.full(count, np.nan)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.array([has_label(labels).sum()])

    def relabel(self, labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return labels

    def strata(self, labels: np.ndarray, share: float) -> np.ndarray:
        labels = labels.astype(np.float32)  # A stored run must get the split that it had.
        count = int(np.clip(len(labels) * min(share, 1 - share) // 2, 1, MAX_QUANTILES))
        edges = np.quantile(labels, np.arange(1, count) / count)
        return np.unique(np.searchsorted(edges, labels), return_inverse=True)[1].astype(np.int32)

    def summary(self, labels: np.ndarray) -> dict[str, Any]:
        values = {"min": labels.min(), "median": np.median(labels), "mean": labels.mean()}
        values |= {"max": labels.max(), "std": labels.std()}
        decimals = _decimals(values["std"] or abs(values["mean"]) or 1.0, 7)
        return {"values": {name: round(float(x), decimals) for name, x in values.items()}}

    def scale_of(self, labels: np.ndarray) -> dict[str, Any]:
        if _fits_float32(labels.mean(), labels.std()):
            labels = labels.astype(np.float32)
        mean, std = float(labels.mean(dtype=np.float64)), float(labels.std(dtype=np.float64))
        return {"value_mean": mean, "value_std": std or 1.0}

    def centred(self, values: np.ndarray) -> np.ndarray:
        """`values` less the mean, which float32 holds well however large the mean is."""
        if not self.offset:
            values = values.astype(np.float32)
        return (values - self.value_mean).astype(np.float32)

    def format(self, label: Any) -> str:
        return np.format_float_positional(label, trim="-")

    def value(self, label: Any) -> float:
        return float(self.format(label))

    def parse(self, text: str, where: str) -> float:
        plain = text.replace("\u2212", "-")
        if (
            not _NUMBER.fullmatch(plain)
            or abs(value := float(plain.replace(",", "."))) > MAX_NUMBER
        ):
            raise InputError(
                f"{where} has the label {text!r}, which is not a plain number.",
                "Write numbers such as 1250.5, without units or thousands separators.",
            )
        return value

    @property
    def decimals(self) -> int:
        return _decimals(self.value_std, 3)

    def rounded(self, value: float) -> str:
        """`value` to about a hundredth of the training values' standard deviation."""
        return f"{value:.{self.decimals}f}"

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return logits.astype(np.float64) * self.value_std + self.value_mean

    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        values = self.activate(logits)[:, 0].tolist()
        return [{"value": value, "top": [], "probabilities": {}} for value in values]

    def truth(self, answer: Answer, label: Any) -> dict[str, Any]:
        if np.isnan(label):
            return {"truth": None, "correct": None, "error": None}
        true = self.value(label)
        return {"truth": true, "correct": None, "error": answer["value"] - true}

    def same_decision(self, one: Answer, other: Answer) -> bool:
        return abs(one["value"] - other["value"]) <= self.value_std / 100

    def describe(self, answer: Answer) -> str:
        return f"{self.classes[0].name} {self.rounded(answer['value'])}"

    def folders(self, answer: Answer) -> list[str]:
        raise InputError(
            "--sort makes a folder for each class, and this model predicts a number.",
            "Use --csv, and sort that table by its value column.",
        )

    @property
    def output_name(self) -> str:
        return "value_minus_mean" if self.offset else "value"

    @property
    def offset(self) -> float:
        return 0.0 if _fits_float32(self.value_mean, self.value_std) else self.value_mean

    def logits_of(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs.astype(np.float64) - (self.value_mean - self.offset)) / self.value_std

    def metadata(self) -> dict[str, Any]:
        stored = {"task": self.task, "value_mean": self.value_mean, "value_std": self.value_std}
        return stored | ({"value_offset": self.offset} if self.offset else {})

    def _same(self, parsed: Any, label: Any, text: str) -> bool:
        # A spreadsheet saves the digits that it shows.
        decimals = len(text.replace(",", ".").partition(".")[2])
        return math.isclose(parsed, label, rel_tol=1e-5, abs_tol=0.51 * 0.1**decimals)


_SPACES: dict[str, type[LabelSpace]] = {
    "single": SingleLabelSpace,
    "multi": MultiLabelSpace,
    "number": NumberSpace,
    "anomaly": AnomalySpace,
}


def comparable(text: str) -> str:
    """`text` without the differences that a page, a spreadsheet or a file system may introduce."""
    text = unicodedata.normalize("NFC", text.encode("utf-8", "backslashreplace").decode())
    return " ".join(text.strip().strip("\ufeff\u200b\x1a").split())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # Callers check the loss for NaN.
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities.astype(np.float64), 1e-37))


def _fits_float32(mean: float, std: float) -> bool:
    """Whether float32 keeps such numbers to about a thousandth of their standard deviation.

    Those that it does are rounded to it for training, so that stored runs can be repeated exactly.
    """
    return abs(mean) <= 10_000 * std


def _decimals(spread: float, digits: int) -> int:
    """How many decimals show `spread` to this many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(spread)))
