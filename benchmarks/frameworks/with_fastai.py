"""Transfer learning with the settings of the first lesson of fastai's course."""

import torch
from fastai.vision import all as fastai

from benchmarks.frameworks.with_torch import configure

SIDE, BATCH = 192, 32


def fine_tune(folder: str, model: str, epochs: int) -> float:
    """Returns the accuracy on the test folder."""
    configure()
    fastai.set_seed(0)
    loaders = fastai.ImageDataLoaders.from_folder(
        folder,
        valid="test",
        item_tfms=fastai.Resize(SIDE, method="squish"),
        bs=BATCH,
        device=torch.device("cpu"),
    )
    learner = fastai.vision_learner(loaders, model, metrics=fastai.accuracy)
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs)
    return float(learner.final_record[-1])
