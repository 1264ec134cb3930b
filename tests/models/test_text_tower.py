"""SigLIP's text tower, on a small model written here in transformers' layout."""

from pathlib import Path

import numpy as np
import pytest
from models.test_pretrained import saved, tensors
from models.test_pretrained_towers import PROCESSOR, SIGLIP, siglip_tensors

import onchip
from onchip.models.pretrained.text_tower import TextTower

WORDS = ["</s>", "<unk>", "red", "hat", "dog"]


@pytest.fixture
def siglip(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    block = {f"self_attn.{part}_proj": (6, 6) for part in ("q", "k", "v", "out")}
    block |= {"mlp.fc1": (12, 6), "mlp.fc2": (6, 12), "layer_norm1": (6,), "layer_norm2": (6,)}
    layers = {f"encoder.layers.0.{name}": shape for name, shape in block.items()}
    tables = {
        "embeddings.token_embedding.weight": (5, 6),
        "embeddings.position_embedding.weight": (4, 6),
    }
    text = tensors(layers | {"final_layer_norm": (6,), "head": (6, 6)}, tables)
    weights = {f"text_model.{name}": w for name, w in text.items()} | {
        "logit_scale": np.zeros(1, "f4")
    }
    config = SIGLIP | {"text_config": {"num_attention_heads": 2, "num_hidden_layers": 1}}
    folder = saved(tmp_path / "model", config, siglip_tensors() | weights, PROCESSOR)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text("{}")
    return folder


def test_texts_are_lowered_padded_and_cut_to_one_length(siglip):
    hat, loud, dog, cut, longer = TextTower(siglip)(
        ["red hat", "RED Hat", "dog", "dog " * 4, "dog " * 4 + "hat"]
    )
    assert np.array_equal(hat, loud) and np.array_equal(cut, longer)
    assert not np.allclose(hat, dog) and not np.allclose(dog, cut)


@pytest.mark.slow
def test_similar_ranks_images_by_their_cosine_with_the_words(siglip):
    images = np.random.default_rng(0).integers(0, 255, (6, 4, 4, 3), np.uint8)
    found = onchip.similar(
        (images, np.arange(6) % 2), "red hat", model=siglip, device="cpu", precision="float32"
    )
    embedded, (words,) = (
        onchip.load(siglip, device="cpu").embed(images),
        TextTower(siglip)(["red hat"]),
    )
    cosines = embedded @ words / np.linalg.norm(embedded, axis=1) / np.linalg.norm(words)
    assert [match["similarity"] for match in found["matches"]] == pytest.approx(
        sorted(cosines)[::-1], abs=1e-3
    )
