"""The losses and metrics of each task. `LabelSpace` holds the rest of what differs between them."""

from onchip.runs.model import ModelCard
from onchip.tasks.anomaly import Anomaly
from onchip.tasks.base import EvalResult, Outputs, Suspects, Task
from onchip.tasks.multi_label import MultiLabel
from onchip.tasks.number import Number
from onchip.tasks.single_label import SingleLabel

__all__ = ["TASKS", "EvalResult", "Outputs", "Suspects", "Task", "task_of"]

TASKS: dict[str, type[Task]] = {
    "single": SingleLabel,
    "multi": MultiLabel,
    "number": Number,
    "anomaly": Anomaly,
}


def task_of(card: ModelCard) -> Task:
    """The task that a model was made for."""
    return TASKS[card.task](card)
