"""The errors that reach users. Each names its cause and its fix, and carries an exit status."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any


class OnchipError(Exception):
    """A failure that onchip can explain."""

    exit_status = 1
    heading = "Error"

    def __init__(self, cause: str, fix: str = "", *, result: dict[str, Any] | None = None) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix
        self.result = result
        """What the command returns despite the error, such as the record of a stopped run."""

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}" if self.fix else self.cause


class InputError(OnchipError, ValueError):
    """Data, a file or an argument cannot be used."""

    exit_status = 2


class NewerFormat(InputError):
    """A stored file is intact, but a later release wrote it."""


class HardwareError(OnchipError):
    """The hardware asked for cannot be used, or did not do the work."""

    exit_status = 3


class Interrupted(OnchipError):
    """A signal stopped the run after a checkpoint was saved."""

    exit_status = 75
    heading = "Interrupted"


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest known one, then all of them if they are few."""
    names = list(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return (guess + (f"Choose from: {', '.join(names)}." if len(names) <= 24 else "")).strip()


_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 2, 200, 200


def shown(value: object) -> str:
    """`value` for a message, cut short if it is long."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print thousands of digits.
        return "a huge number"


def require(holds: bool, name: str, value: object, rule: str) -> None:
    """Refuse a setting whose value breaks `rule`, worded to follow "must be"."""
    if not holds:
        raise InputError(f"{name} must be {rule}, not {shown(value)}.")
