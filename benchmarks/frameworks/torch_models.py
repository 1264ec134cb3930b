"""A recipe's model, loss and optimiser in plain PyTorch."""

import fnmatch
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from onchip.recipes.recipe import Phase, Recipe

ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU}


def model_for(recipe: Recipe, shape: tuple[int, int, int], classes: int) -> nn.Module:
    choice = recipe.model
    if choice.architecture == "stack":
        outputs = 1 if choice.two_class_head == "sigmoid" and classes == 2 else classes
        last = {"type": "classifier", "units": outputs, **choice.options.get("classifier", {})}
        return _stack([*choice.options["layers"], last], shape)
    if choice.architecture == "vit":
        return _Dinov2(shape[0], classes)
    from torchvision import models

    if choice.architecture == "inception_v3":
        return models.Inception3(classes, init_weights=False, dropout=choice.options["dropout"])
    return models.get_model(choice.architecture, num_classes=classes, zero_init_residual=True)


class _Dinov2(nn.Module):
    """timm's DINOv2-small, with fused attention and position embeddings made for this size."""

    def __init__(self, side: int, classes: int) -> None:
        import timm

        super().__init__()
        self.backbone = timm.create_model(
            "vit_small_patch14_dinov2", img_size=side, init_values=1.0
        )
        self.classifier = nn.Linear(2 * self.backbone.embed_dim, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.backbone.forward_features(images)
        return self.classifier(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def _stack(tables: list[dict[str, Any]], shape: tuple[int, int, int]) -> nn.Module:
    """Layers get onchip's names, so that a recipe's `l2_on` applies to them."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    example = torch.zeros(2, shape[2], *shape[:2])
    for position, table in enumerate(tables):
        kind = table["type"]
        number = 1 + sum(earlier["type"] == kind for earlier in tables[:position])
        for part, layer in enumerate(_layers(table, example)):
            own = kind if kind == "classifier" else f"{kind}{number}"
            layers[own if hasattr(layer, "weight") else f"{own}_{part}"] = layer
            with torch.no_grad():
                example = layer.eval()(example)
    return nn.Sequential(layers).train()


def _layers(table: dict[str, Any], example: torch.Tensor) -> Iterator[nn.Module]:
    match table["type"]:
        case "conv":
            padding = table["size"] // 2 if table.get("padding") == "same" else 0
            layer = nn.Conv2d(example.shape[1], table["filters"], table["size"], padding=padding)
            yield _initialised(layer, table)
        case "dense" | "classifier":
            yield nn.Flatten()
            yield _initialised(nn.Linear(example[0].numel(), table["units"]), table)
        case "batch_norm":
            yield nn.BatchNorm2d(example.shape[1], eps=1e-3, momentum=0.01)
        case "dropout":
            yield nn.Dropout(table["rate"])
        case other:
            raise ValueError(f"There is no PyTorch layer for {other!r}.")
    if "activation" in table:
        yield ACTIVATIONS[table["activation"]](inplace=True)
    if "pool" in table:
        yield nn.MaxPool2d(table["pool"])


def _initialised(layer: nn.Conv2d | nn.Linear, table: dict[str, Any]) -> nn.Module:
    if sd := table.get("kernel_sd"):
        nn.init.trunc_normal_(layer.weight, std=sd, a=-2 * sd, b=2 * sd)
    else:
        nn.init.xavier_uniform_(layer.weight)
    nn.init.constant_(layer.bias, table.get("bias", 0.0))
    return layer


def loss_of(outputs: Any, labels: torch.Tensor, phase: Phase) -> torch.Tensor:
    if isinstance(outputs, tuple):
        main, auxiliary = (loss_of(logits, labels, phase) for logits in outputs)
        return main + phase.loss.auxiliary * auxiliary
    if outputs.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())
    return functional.cross_entropy(outputs, labels, label_smoothing=phase.loss.label_smoothing)


def optimizer_for(
    model: nn.Module, phase: Phase, rate: float, *, in_graph: bool = False
) -> torch.optim.Optimizer:
    """Fused where PyTorch has that. Its `weight_decay` is the gradient of an L2 penalty."""
    penalised, free = [], []
    for name, weight in model.named_parameters():
        ours = name.replace(".weight", ".kernel") if weight.ndim > 1 else name
        matches = any(fnmatch.fnmatchcase(ours, pattern) for pattern in phase.loss.l2_on)
        (penalised if matches or not phase.loss.l2 else free).append(weight)
    groups = [{"params": penalised, "weight_decay": phase.loss.l2}, {"params": free}]
    groups, how = [group for group in groups if group["params"]], phase.optimizer
    if how.name == "sgd":
        return torch.optim.SGD(groups, rate, how.momentum, nesterov=how.nesterov, fused=True)
    if how.name == "adam":
        betas = how.beta1, how.beta2
        if how.weight_decay:
            return torch.optim.AdamW(
                model.parameters(), rate, betas, how.epsilon, how.weight_decay, fused=True
            )
        return torch.optim.Adam(groups, rate, betas, how.epsilon, fused=True, capturable=in_graph)
    return torch.optim.RMSprop(
        groups,
        rate,
        alpha=how.decay,
        eps=how.epsilon,
        momentum=how.momentum,
        foreach=True,
        capturable=in_graph,
    )
