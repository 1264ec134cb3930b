"""Whole runs in PyTorch and timm."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import AGREEMENT_RATE, normalised
from benchmarks.frameworks.torch_models import loss_of, model_for, optimizer_for
from benchmarks.frameworks.with_torch import configure
from onchip.recipes import load
from onchip.recipes.recipe import Recipe


def _images(pixels: np.ndarray, recipe: Recipe) -> torch.Tensor:
    return torch.from_numpy(normalised(pixels, recipe)).permute(0, 3, 1, 2)


def lenet(data: str, target: float, seed: int, limit: int | None) -> list[tuple[float, float]]:
    """The moment and test accuracy after each epoch, on a clock that stops for evaluations."""
    configure()
    torch.manual_seed(seed)
    recipe, arrays = load.load("mnist-lenet"), np.load(data)
    phase, pixels = recipe.phase[0], arrays["x_train"]
    held = round(len(pixels) * recipe.validation.fraction)
    images = _images(pixels[held:], recipe).split(phase.batch_size)
    labels = torch.from_numpy(arrays["y_train"][held:]).long().split(phase.batch_size)
    test, answers = _images(arrays["x_test"], recipe), torch.from_numpy(arrays["y_test"])
    model = model_for(recipe, pixels.shape[1:], 10).to(memory_format=torch.channels_last)
    optimizer = optimizer_for(model, phase, phase.schedule.lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, phase.schedule.factor)
    scores, paused, left = [], 0.0, limit or math.inf
    for _ in range(int(phase.epochs)):
        for batch, truth in zip(images, labels, strict=True):
            optimizer.zero_grad()
            loss_of(model(batch), truth, phase).backward()
            optimizer.step()
            if not (left := left - 1):
                break
        schedule.step()
        stopped = time.time()
        with torch.no_grad():
            guesses = torch.cat([model.eval()(part).argmax(1) for part in test.split(250)])
        model.train()
        scores.append((stopped - paused, int((guesses == answers).sum()) / len(answers)))
        paused += time.time() - stopped
        if scores[-1][1] >= target or not left:
            break
    return scores


def predict(name: str, photo: str) -> int:
    """As timm's model cards do it."""
    import timm
    from PIL import Image

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        return int(model(transform(Image.open(photo).convert("RGB"))[None]).argmax())


def resnet_losses(folder: str, name: str, device: str, batch: int) -> list[list[float]]:
    """In NCHW and in channels_last. Leaves the starting weights in the folder for onchip."""
    import timm

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    recipe, arrays = load.load("imagenet-resnet50"), np.load(Path(folder, "batches.npz"))
    phase, place = recipe.phase[0], "cuda" if device == "gpu" else "cpu"
    images = _images(arrays["pixels"], recipe).to(place)
    labels = torch.from_numpy(arrays["labels"]).long().to(place)
    first = timm.create_model(name, num_classes=int(labels.max()) + 1)
    timm.models._hub.save_for_hf(first, Path(folder, "weights"), safe_serialization=True)

    def losses(layout: torch.memory_format) -> list[float]:
        model = copy.deepcopy(first).to(place, memory_format=layout)
        optimizer, found = optimizer_for(model, phase, AGREEMENT_RATE), []
        for inputs, truth in zip(images.split(batch), labels.split(batch), strict=True):
            optimizer.zero_grad()
            loss = loss_of(model(inputs.contiguous(memory_format=layout)), truth, phase)
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    return [losses(torch.contiguous_format), losses(torch.channels_last)]
