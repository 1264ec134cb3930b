"""What a model predicts for an image. A `Task` holds all that depends on that choice."""

from onchip.runs.model import ModelCard
from onchip.tasks.base import Answer, EvalResult, Outputs, Task
from onchip.tasks.multi_label import MultiLabel
from onchip.tasks.number import Number
from onchip.tasks.single_label import SingleLabel

__all__ = ["TASKS", "Answer", "EvalResult", "Outputs", "Task", "task_of"]

TASKS: dict[str, type[Task]] = {"single": SingleLabel, "multi": MultiLabel, "number": Number}


def task_of(card: ModelCard) -> Task:
    """The task that a model was made for."""
    return TASKS[card.task](card)
