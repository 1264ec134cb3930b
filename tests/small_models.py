"""Small model files of each architecture and task, made without training."""

import dataclasses

import numpy as np

from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, encode_model
from onchip.runtime.classes import ImageClass
from onchip.runtime.preprocess import Preprocess

CLASSES = tuple(map(ImageClass.of, ("cat", "Füchse", 'a "dog"')))
PHOTOS = Preprocess(
    height=10, width=12, channels=3, fit="crop", crop_fraction=0.8, mean=(90, 100, 110), std=(60,)
)
CLASSIC = [
    {"type": "batch_norm"},
    {"type": "conv", "filters": 4, "size": 2, "padding": "same", "activation": "elu", "pool": 2},
    {"type": "dropout", "rate": 0.5},
    {"type": "dense", "units": 8, "activation": "gelu"},
]
MODERN = [
    {"type": "whiten"},
    {"type": "block", "filters": 4, "stride": 2, "pool": 2, "activation": "tanh"},
    {"type": "global_pool"},
]
BLOCK = {"filters": 8, "size": 3, "first_size": 3, "expansion": 2, "excite": True}
MOBILE = {"stages": [[BLOCK]], "stem": 8, "features": 16}
VIT = {"width": 8, "depth": 2, "heads": 2, "mlp_width": 8, "patch": 2, "grid": 3}
REGISTERS = {"registers": 2, "features": ["2.token", "1.max"]}
SIGLIP = {"gelu": "tanh", "class_token": False, "attention_pool": True}
SIGLIP |= {"features": ["embedding", "1.mean"]}
MEMBERS = [
    {"options": VIT | {"patch": 1, "features": ["2.token", "1.max"]}, "mean": [90], "std": [50]},
    {"options": VIT | SIGLIP | {"width": 4, "patch": 2}, "mean": [120, 130, 140], "std": [70]},
]
CARDS = {
    "classic": {"options": {"layers": CLASSIC}, "temperature": 2.0},
    "modern": {"options": {"layers": MODERN, "views": ["mirror", "shift"]}},
    "sigmoid": {"options": {"layers": []}, "head": "sigmoid", "classes": CLASSES[:2]},
    "resnet18": {"architecture": "resnet18"},
    "multi": {
        "options": {"layers": []},
        "task": "multi",
        "thresholds": (0.01, 0.5, 0.99),
        "temperature": 2.0,
    },
    "number": {
        "options": {"layers": []},
        "task": "number",
        "classes": CLASSES[:1],
        "value_mean": 1990.0,
        "value_std": 20.0,
    },
    "mobilenetv3": {"architecture": "mobilenetv3_small", "options": MOBILE},
    "mobilenetv4": {"architecture": "mobilenetv4_conv_small", "options": MOBILE},
    "efficientnet": {
        "architecture": "efficientnet_b0",
        "options": MOBILE | {"tensorflow_padding": True},
    },
    "convnext": {"architecture": "convnext_atto", "options": {"depths": [1, 1], "widths": [8, 8]}},
    "vit": {"architecture": "vit", "options": VIT | {"pool": "token+mean"}},
    "registers": {"architecture": "vit", "options": VIT | REGISTERS},
    "siglip": {"architecture": "vit", "options": VIT | SIGLIP},
    "ensemble": {
        "architecture": "ensemble",
        "options": {"members": MEMBERS, "tiles": True},
        "preprocess": dataclasses.replace(PHOTOS, height=8),
    },
}


def stored(folder, name, reference=None, **changes):
    """A model file in which no weight is neutral."""
    usual = {"architecture": "stack", "classes": CLASSES, "preprocess": PHOTOS}
    card, rng = ModelCard(**usual | CARDS[name] | changes), np.random.default_rng(0)

    def drawn(name, like):
        if name.endswith(("variance", "scale", "seen", "threshold")):
            return np.asarray(rng.uniform(0.5, 1, like.shape), np.float32)
        bound = (6 / np.prod(like.shape[:-1])) ** 0.5 if like.ndim > 1 else 0.3
        return (rng.random(like.shape, np.float32) * 2 - 1) * np.float32(bound)

    weights = (
        {n: drawn(n, like) for n, like in own.items()} for own in build(card, Compute()).shapes
    )
    (folder / f"{name}.safetensors").write_bytes(
        b"".join(encode_model(Model(card, *weights, reference)))
    )
    return folder / f"{name}.safetensors"
