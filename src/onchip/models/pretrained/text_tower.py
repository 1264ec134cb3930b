"""SigLIP's text tower, which puts words in the space of its image tower's embedding.

It runs in NumPy: a few short texts take less time than compiling it would.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onchip.models.pretrained import is_pretrained
from onchip.models.pretrained.source import TEXT_TOWER, ModelFiles
from onchip.runtime.errors import InputError
from onchip.runtime.extras import optional

DEFAULT = "google/siglip2-base-patch16-224"
PREFIX, TOKENS = "text_model.", "embeddings.token_embedding.weight"


def has_text_tower(name: str) -> bool:
    """Whether the model called `name` is a SigLIP with both towers."""
    return (
        is_pretrained(name)
        and ModelFiles(name).table("config.json").get("model_type", str) == "siglip"
    )


class TextTower:
    """Downloads the tower of the model called `name`, if that is needed.

    Attributes:
        scale: What the model multiplies a cosine by to get a logit.
    """

    def __init__(self, name: str) -> None:
        tokenizers, self._files = optional("tokenizers"), ModelFiles(name)
        config = self._files.table("config.json").inner("text_config")
        self._heads = config.get("num_attention_heads", int, 12)
        self._depth = config.get("num_hidden_layers", int, 12)
        self._epsilon = config.get("layer_norm_eps", float, 1e-6)
        with self._files.tensors(TEXT_TOWER) as file:
            names = [n for n in file.keys() if n.startswith(PREFIX) and n != PREFIX + TOKENS]  # noqa: SIM118
            if not names:
                raise InputError(f"{name} has no text tower.", f"Use --model {DEFAULT}.")
            self._weights = {
                n.removeprefix(PREFIX): np.asarray(file.get_tensor(n), np.float32) for n in names
            }
            self.scale = math.exp(file.get_tensor("logit_scale").item())
        self._positions = self._weights["embeddings.position_embedding.weight"]
        self._tokenizer = tokenizers.Tokenizer.from_file(str(self._files.file("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(len(self._positions))
        settings = self._files.table("tokenizer_config.json")
        self._padding = self._tokenizer.token_to_id(settings.get("pad_token", str, "</s>"))
        self._embed = functools.lru_cache(maxsize=4096)(self._embedding)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width) embeddings of `texts`, which are not normalised."""
        return np.stack([self._embed(text.lower()) for text in texts])

    def _embedding(self, text: str) -> np.ndarray:
        ids = self._tokenizer.encode(text.encode("utf-8", "replace").decode()).ids
        # It was trained on this length alone, and reads the last place.
        ids += [self._padding] * (len(self._positions) - len(ids))
        with self._files.tensors(TEXT_TOWER) as file:  # The table is most of the file.
            table = file.get_slice(PREFIX + TOKENS)
            x = np.concatenate([table[id : id + 1] for id in ids]) + self._positions
        for block in (f"encoder.layers.{number}." for number in range(self._depth)):
            x = x + self._attention(self._norm(x, block + "layer_norm1"), block + "self_attn.")
            hidden = self._dense(self._norm(x, block + "layer_norm2"), block + "mlp.fc1")
            hidden *= 0.5 + 0.5 * np.tanh(
                math.sqrt(2 / math.pi) * hidden * (1 + 0.044715 * hidden**2)
            )
            x = x + self._dense(hidden, block + "mlp.fc2")
        return self._dense(self._norm(x[-1], "final_layer_norm"), "head")

    def _attention(self, x: np.ndarray, at: str) -> np.ndarray:
        query, key, value = (
            self._dense(x, f"{at}{part}_proj").reshape(len(x), self._heads, -1).swapaxes(0, 1)
            for part in "qkv"
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ value
        return self._dense(mixed.swapaxes(0, 1).reshape(x.shape), at + "out_proj")

    def _dense(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._epsilon)
        return x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
