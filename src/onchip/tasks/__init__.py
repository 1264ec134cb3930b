"""What a model predicts for an image. A `Task` holds all that depends on that choice."""

from onchip.runs.model import ModelCard
from onchip.tasks.base import EvalResult, Outputs, Task
from onchip.tasks.single_label import SingleLabel

__all__ = ["EvalResult", "Outputs", "Task", "task_of"]


def task_of(card: ModelCard) -> Task:
    """The task that a model was made for."""
    return SingleLabel(card)
