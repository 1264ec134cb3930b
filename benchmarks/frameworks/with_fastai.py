"""Transfer learning with fastai's `fine_tune`, in batches that suit a few hundred images."""

import torch
from fastai.vision import all as fastai

from benchmarks.frameworks.with_torch import configure, fast_precision

SIDE, BATCH = 192, 16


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
        num_workers=0,
    )
    learner = fastai.vision_learner(loaders, model, metrics=fastai.accuracy)
    learner.model.to(memory_format=torch.channels_last)
    learner.model.forward = fast_precision()(learner.model.forward)
    learner.model.register_forward_hook(lambda module, images, logits: logits.float())
    # Scoring the test images after every epoch would only cost time.
    skip = fastai.Callback(before_validate=_cancel_validation)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs, base_lr=5e-3, freeze_epochs=3, cbs=[skip])
        return float(learner.validate()[-1])


def _cancel_validation(callback: fastai.Callback) -> None:
    raise fastai.CancelValidException
