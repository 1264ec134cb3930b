"""Several DATA are one data set."""

import numpy as np
import pytest
from helpers import TINY_CNN, command_json, stripes, written
from PIL import Image

from onchip.data.merging import merged
from onchip.data.sources import open_data
from onchip.runtime.errors import InputError


def made(top, *folders):
    for label, folder in enumerate(folders):
        (top / folder).mkdir(parents=True)
        for number, pixels in enumerate(
            stripes(15, seed=len(str(top.name)) + label)[0][label % 3 :: 3]
        ):
            Image.fromarray(pixels).save(top / folder / f"{number}.png")
    return top


def counts(dataset):
    space = dataset.label_space
    return {
        s: dict(zip(space.names, space.counts(e.labels).tolist(), strict=True))
        for s, e in dataset.splits.items()
    }


def test_classes_match_by_name_and_splits_stay_apart(tmp_path):
    old = made(tmp_path / "old", "train/cat", "train/dog", "test/dog")
    sources = old, made(tmp_path / "week", "dog", "ant"), made(tmp_path / "more", "cat") / "cat"
    joined = merged(list(map(open_data, sources)))
    assert counts(joined) == {
        "train": {"ant": 5, "cat": 10, "dog": 10},
        "test": {"ant": 0, "cat": 0, "dog": 5},
    }
    train = joined.splits["train"]
    assert all(
        joined.label_space.names[train.labels[row]] in train.path(row)[-10:] for row in range(25)
    )


def test_what_cannot_be_joined_is_refused(tmp_path):
    old = open_data(made(tmp_path / "old", "cat", "dog"))
    with pytest.raises(InputError, match="'cat' is spelt 'Cat'"):
        merged([old, open_data(made(tmp_path / "new", "Cat"))])
    with pytest.raises(InputError, match="holds arrays"):
        merged([old, open_data((np.zeros((4, 8, 8), np.uint8), np.arange(4) % 2))])


@pytest.mark.slow
def test_train_takes_a_new_kind_as_further_data(tmp_path):
    sources = made(tmp_path / "old", "cat", "dog"), made(tmp_path / "newer", "fox")
    flags = "--recipe", written(tmp_path / "t.toml", TINY_CNN), "--out", tmp_path / "run"
    record = command_json("train", *sources, *flags, "--device", "cpu")
    assert (record["classes"], record["data"]["train"] + record["data"]["val"]) == (
        ["cat", "dog", "fox"],
        15,
    )
