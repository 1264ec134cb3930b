"""The same work in each framework. Only the process that uses a framework imports it."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Runner:
    """What a module's `prepare` returns to the worker that times it."""

    advance: Callable[[int], int]
    """Take at least so many steps, wait for the device, and return the number of images done."""
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    release: Callable[[], None] = lambda: None
    """Free what the other frameworks could use until the next round."""
    program: Callable[[], str] = str
    """The text of the compiled program, where there is one."""
