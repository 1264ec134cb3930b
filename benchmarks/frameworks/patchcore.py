"""PatchCore (Roth et al., 2022) with anomalib's default settings, as a plain PyTorch script."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from scipy.stats import rankdata
from torch.nn import functional
from torchvision.transforms import v2

from benchmarks.frameworks.with_torch import configure, fast_precision

SIDE, BATCH, NEIGHBOURS, CORESET, PROJECTED = 256, 8, 9, 0.1, 128


@torch.no_grad()
def fit(folder: str, name: str) -> dict[str, float]:
    """Returns the image and the pixel AUROC on a folder in MVTec's layout."""
    configure()
    torch.manual_seed(0)
    model = timm.create_model(name, True, features_only=True, out_indices=(2, 3)).eval()
    model.to(memory_format=torch.channels_last)
    normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    transform = v2.Compose(
        [v2.Resize((SIDE, SIDE)), v2.ToImage(), v2.ToDtype(torch.float32, True), normalise]
    )

    def patches(paths: list[Path]) -> torch.Tensor:
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        with fast_precision():
            maps = model(images.contiguous(memory_format=torch.channels_last))
        fine, coarse = (functional.avg_pool2d(one.float(), 3, 1, 1) for one in maps)
        coarse = functional.interpolate(coarse, fine.shape[-2:], mode="bilinear")
        return torch.cat([fine, coarse], 1).flatten(2).transpose(1, 2)

    train, test = (sorted(Path(folder, split).glob("*/*")) for split in ("train", "test"))
    memory = _coreset(
        torch.cat([patches(train[n : n + BATCH]) for n in range(0, len(train), BATCH)]).flatten(
            0, 1
        )
    )
    scores, maps = [], []
    for start in range(0, len(test), BATCH):
        for own in patches(test[start : start + BATCH]):
            distances, nearest = torch.cdist(own, memory).min(1)
            worst = distances.argmax()
            around = torch.cdist(memory[nearest[worst]][None], memory)[0].topk(
                NEIGHBOURS, largest=False
            )[1]
            weight = 1 - torch.cdist(own[worst][None], memory[around])[0].softmax(0)[0]
            scores.append(float(weight * distances[worst]))
            enlarged = functional.interpolate(distances.view(1, 1, SIDE // 8, -1), SIDE)
            maps.append(v2.functional.gaussian_blur(enlarged, 33, 4.0).numpy().ravel())
    bad = np.array([path.parent.name != "good" for path in test])
    masks = np.zeros((len(test), SIDE * SIDE), bool)
    for row in np.flatnonzero(bad):
        mask = Image.open(
            Path(folder, "ground_truth", test[row].parent.name, f"{test[row].stem}_mask.png")
        )
        masks[row] = np.asarray(mask.convert("L").resize((SIDE, SIDE))).ravel() > 127
    return {
        "auroc": _auroc(scores, bad),
        "pixel_auroc": _auroc(np.ravel(maps)[::7], masks.ravel()[::7]),
    }


def _coreset(patches: torch.Tensor) -> torch.Tensor:
    """Greedily the farthest from those chosen, in a random projection."""
    points = patches @ torch.randn(patches.shape[1], PROJECTED)
    lengths, chosen = points.square().sum(1), [0]
    gaps = torch.full((len(points),), torch.inf)
    while len(chosen) < CORESET * len(points):
        gaps = torch.minimum(
            gaps, torch.addmv(lengths + lengths[chosen[-1]], points, points[chosen[-1]], alpha=-2)
        )
        chosen.append(int(gaps.argmax()))
    return patches[chosen]


def _auroc(scores: object, bad: np.ndarray) -> float:
    return float((rankdata(scores)[bad].mean() - (bad.sum() + 1) / 2) / (~bad).sum())
