"""Fine-tunes a timm network as its authors do: AdamW with a decay by layer, and a cosine rate."""

import timm
import timm.optim
import torch
from torch.nn import functional
from torchvision import datasets
from torchvision.transforms import v2

from benchmarks.frameworks.with_torch import configure, fast_precision

SIDE, BATCH, LR = 224, 16, 4e-4


def fine_tune(folder: str, name: str, epochs: int) -> float:
    """Returns the accuracy on the test folder."""
    configure()
    torch.manual_seed(0)
    last = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    resize = v2.Resize((SIDE, SIDE), v2.InterpolationMode.BICUBIC)
    varied = v2.RandomResizedCrop(SIDE, (0.6, 1.0)), v2.RandomHorizontalFlip()
    train = datasets.ImageFolder(f"{folder}/train", v2.Compose([resize, *varied, *last, normalise]))
    test = datasets.ImageFolder(f"{folder}/test", v2.Compose([resize, *last, normalise]))
    model = timm.create_model(name, True, num_classes=len(train.classes), drop_path_rate=0.1)
    model.to(memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", LR, 0.05, layer_decay=0.8)
    rates = [LR * group["lr_scale"] for group in optimizer.param_groups]
    batches = torch.utils.data.DataLoader(train, BATCH, shuffle=True, drop_last=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rates, epochs * len(batches), pct_start=0.15, cycle_momentum=False
    )

    def logits(images: torch.Tensor) -> torch.Tensor:
        with fast_precision():
            return model(images.contiguous(memory_format=torch.channels_last)).float()

    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            functional.cross_entropy(logits(images), labels, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        batches = torch.utils.data.DataLoader(test, BATCH)
        return sum(int((logits(x).argmax(1) == y).sum()) for x, y in batches) / len(test)
