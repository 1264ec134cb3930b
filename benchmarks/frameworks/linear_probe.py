"""The photo job as a plain PyTorch script: frozen DINOv2 features, then logistic regression."""

import time

import torch
from PIL import Image
from torch.nn import functional
from torchvision import datasets, transforms
from transformers import AutoModel

from benchmarks.frameworks.with_torch import fast_precision

BATCH, L2 = 16, 0.01


def fit(folder: str, name: str, side: int) -> dict[str, float]:
    """Returns the accuracy on the test folder, and the seconds taken after the imports."""
    started = time.perf_counter()
    model = AutoModel.from_pretrained(name).eval()
    transform = transforms.Compose(
        [
            transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )

    def decode(path: str) -> Image.Image:
        with Image.open(path) as image:
            image.draft("RGB", (side, side))
            return image.convert("RGB")

    @torch.no_grad()
    def features(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        photos = datasets.ImageFolder(f"{folder}/{split}", transform, loader=decode)
        rows = []
        for images, _ in torch.utils.data.DataLoader(photos, BATCH):
            with fast_precision():
                tokens = model(images).last_hidden_state.float()
            rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        return torch.cat(rows), torch.tensor(photos.targets)

    (train, labels), (test, answers) = features("train"), features("test")
    linear = torch.nn.Linear(train.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = functional.cross_entropy(linear(train), labels) + L2 * linear.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    accuracy = float((linear(test).argmax(1) == answers).float().mean())
    return {"accuracy": accuracy, "seconds_after_imports": time.perf_counter() - started}
