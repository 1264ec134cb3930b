"""Sets the rule for leaving answers to a person, so that the others keep limits on their errors.

Each limit holds with 95% confidence, by the exact binomial bound, for independent images like those
that it was set on.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onchip.runtime.errors import InputError, suggest
from onchip.runtime.label_space import NEVER, LabelSpace

CONFIDENCE = 0.95
FIRST_TESTED_SHARE = 0.25
CURVE_POINTS = 100


class Answers(NamedTuple):
    """Of labelled images."""

    probabilities: np.ndarray
    true: np.ndarray
    """A mask of each image's classes."""
    unknown: np.ndarray

    def accepted(self, space: LabelSpace) -> np.ndarray:
        """Which answers are neither referred by the rule of `space` nor of an unknown image."""
        return ~(space.referred(self.probabilities) | self.unknown)

    def wrong(self, space: LabelSpace) -> np.ndarray:
        """Which answers have another class than the image, or lack one."""
        return (space.chosen(self.probabilities) != self.true).any(-1)

    def missed(self, space: LabelSpace, position: int) -> np.ndarray:
        """Which answers lack the class at `position`, though the image has it."""
        return self.true[:, position] & ~space.chosen(self.probabilities)[:, position]


def positions_of(space: LabelSpace, max_missed: Mapping[str, float]) -> dict[int, float]:
    """The limits of `max_missed`, by the position in `space` of the class that each names."""
    found = {}
    for name, rate in max_missed.items():
        if (position := space.find(name)) is None:
            raise InputError(
                f"--max-missed names {name!r}, which is not a class of the data.",
                suggest(name, space.names),
            )
        found[position] = rate
    return found


def images_needed(rate: float, errors: int = 0) -> int:
    """The fewest images among which so many `errors` show that the true rate is within `rate`."""
    from scipy.special import nbdtrik

    return errors + 1 + max(0, math.ceil(nbdtrik(CONFIDENCE, errors + 1, rate) - 1e-6))


def errors_allowed(images: Any, rate: float) -> Any:
    """The most errors among so many `images` that show the same, or -1 if none would."""
    from scipy.stats import binom

    count = binom.ppf(1 - CONFIDENCE, images, rate)
    return (count - (binom.cdf(count, images, rate) > 1 - CONFIDENCE)).astype(int)


def fit_rule(
    space: LabelSpace, answers: Answers, max_error: float | None, max_missed: Mapping[int, float]
) -> tuple[LabelSpace, list[str]]:
    """Find the rule that refers the fewest images and keeps the limits.

    Args:
        space: The model's.
        answers: Of images that the model did not learn from.
        max_error: The limit on the share of wrong answers among those that are not referred.
        max_missed: By a class's position, the limit on the share of its images that are answered
            without it and not referred.

    Returns:
        `space` with the rule, and a sentence for each limit that the images cannot show. The rule
        then refers every answer that could break that limit.
    """
    limits, reasons = [NEVER] * len(space.classes), []
    for position, rate in max_missed.items():
        count = int(answers.true[:, position].sum())
        missed = np.sort(
            answers.probabilities[answers.missed(space, position) & ~answers.unknown, position]
        )
        if (allowed := int(errors_allowed(count, rate))) < 0:
            limits[position], name = 0.0, space.names[position]
            reasons.append(
                f"To promise --max-missed {name}={rate:g} takes at least {images_needed(rate):,} "
                f"unrelated images of {name}, and there are {count:,}. "
                f"Every answer but {name} is referred."
            )
        elif allowed < len(missed):
            limits[position] = float(missed[allowed]) * (1 - 1e-3)
    space = dataclasses.replace(space, refer_below=0.0, refer_from=tuple(limits))
    if max_error is None:
        return space, reasons
    kept = answers.accepted(space)
    certainty, wrong = space.certainty(answers.probabilities)[kept], answers.wrong(space)[kept]
    order = np.argsort(-certainty, kind="stable")
    certainty, errors = certainty[order], np.cumsum(wrong[order])
    if count := _surest_within(certainty, errors, max_error):
        below = (certainty[count - 1] + certainty[count]) / 2 if count < len(certainty) else 0
        return dataclasses.replace(space, refer_below=float(below)), reasons
    reasons.append(f"{_why_not(errors, len(kept), max_error)} Every answer is referred.")
    return dataclasses.replace(space, refer_below=NEVER), reasons


def _surest_within(certainty: np.ndarray, errors: np.ndarray, rate: float) -> int:
    """How many of the answers, surest first, keep `rate`.

    The counts at which one more error is allowed are tested in turn, and the first that fails ends
    the search. So the tests need no correction (fixed-sequence testing; Angelopoulos et al., 2021).
    """
    if not len(certainty):
        return 0
    allowed = errors_allowed(np.arange(1, len(certainty) + 1), rate)
    steps = np.flatnonzero(np.diff(allowed, prepend=-1)) + 1
    first = max(steps[steps <= FIRST_TESTED_SHARE * len(certainty)], default=0)
    passed = 0
    for step in [*steps[steps >= first], len(certainty)]:
        count = int(np.searchsorted(-certainty, -certainty[step - 1], side="right"))  # With ties.
        if errors[count - 1] > allowed[count - 1]:
            break
        passed = count
    return passed


def _why_not(errors: np.ndarray, images: int, rate: float) -> str:
    start, least = f"To promise --max-error {rate:g}", images_needed(rate)
    shares = errors / np.arange(1, len(errors) + 1)
    sizes = [int(len(errors) * part) for part in (0.25, 0.5, 0.75, 1) if len(errors) * part >= 1]
    estimates = []
    for size in (size for size in sizes if shares[size - 1] < 0.9 * rate):
        needed = least
        while errors_allowed(needed, rate) < shares[size - 1] * needed:
            needed = math.ceil(1.1 * needed)
        estimates.append(math.ceil(needed * images / size))
    if estimates and min(estimates) > images:
        return (
            f"{start} would take about {min(estimates):,} unrelated labelled images, "
            f"and there are {images:,}."
        )
    if len(errors) < least:
        return (
            f"{start} takes at least {least:,} sure answers for unrelated labelled images, "
            f"and there are {len(errors):,}."
        )
    size = max(least, int(FIRST_TESTED_SHARE * len(errors)))
    return (
        f"{start} takes a better model or more labelled images: {errors[size - 1]:,} of its "
        f"{size:,} surest answers are wrong."
    )


def measure(space: LabelSpace, answers: Answers, max_missed: Mapping[int, float]) -> dict[str, Any]:
    """What the rule of `space` does with `answers`: `automated`, `error`, `missed` and `count`."""
    kept = np.ones(len(answers.true), bool)
    if space.refers:
        kept = answers.accepted(space)
    missed = {
        space.names[p]: int((answers.missed(space, p) & kept).sum()) / int(count)
        for p in max_missed
        if (count := answers.true[:, p].sum())
    }
    error = float(answers.wrong(space)[kept].mean()) if kept.any() else None
    return {"automated": float(kept.mean()), "error": error, "missed": missed, "count": len(kept)}


def broken_limits(
    space: LabelSpace, answers: Answers, max_error: float | None, max_missed: Mapping[int, float]
) -> list[str]:
    """A sentence for each limit that `answers` exceed by more than chance, under `space`'s rule."""
    from scipy.stats import binom

    kept = answers.accepted(space)
    checks = [("--max-error ", max_error, answers.wrong(space)[kept])] if max_error else []
    checks += [
        (
            f"--max-missed {space.names[p]}=",
            rate,
            (answers.missed(space, p) & kept)[answers.true[:, p]],
        )
        for p, rate in max_missed.items()
    ]
    return [
        f"{flag}{rate:g} does not hold on the test images, which give {errors.mean():.1%}. "
        "They differ from those that the rule was set on: add images like them to train."
        for flag, rate, errors in checks
        if len(errors) and binom.sf(errors.sum() - 1, len(errors), rate) < 1 - CONFIDENCE
    ]


def curve(certainty: np.ndarray, wrong: np.ndarray) -> list[list[float]]:
    """Pairs of a share of the answers, the surest first, and the share of those that is `wrong`."""
    counts = np.unique(np.linspace(0, len(wrong), CURVE_POINTS + 1).astype(int).clip(1))
    errors = np.cumsum(wrong[np.argsort(-certainty, kind="stable")])[counts - 1]
    return np.stack([counts / len(wrong), errors / counts], -1).round(5).tolist()
