"""Callbacks, and a loss, an augmentation and a recipe that are given in Python."""

import tomllib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import stripes

import onchip
from onchip.recipes import load
from onchip.runs.folder import RunFolder

pytestmark = pytest.mark.slow

DATA = stripes(96), stripes(30, seed=1)
RECIPE = tomllib.loads("""
model = { architecture = "stack", options.layers = [] }
[[phase]]
steps = 12
batch_size = 16
evaluate_every = 3
optimizer = { name = "sgd" }
schedule = { lr = 0.1 }
""")


@pytest.fixture
def train(tmp_path):
    def trained(out="run", **options):
        options = {"recipe": RECIPE, "device": "cpu"} | options
        return onchip.train(DATA, out=tmp_path / out, **options)

    return trained


def kernel(run):
    return RunFolder(Path(run["path"])).model().params["classifier.kernel"]


class StopAtSix(onchip.Callback):
    def __init__(self):
        self.seen = []

    def on_evaluation(self, scores):
        self.seen.append(scores.step)
        return scores.step == 6

    def on_end(self, record):
        self.seen.append(record["status"])


def test_a_callback_stops_the_run_which_is_then_saved_and_scored(train):
    run = train(callbacks=[callback := StopAtSix()])
    assert callback.seen == [3, 6, "finished"]
    assert (run["steps"], run["recipe"], run["result"]["count"]) == (6, "custom", 30)
    np.testing.assert_array_equal(kernel(run), kernel(train("cut", max_steps=6)))


def test_the_loss_and_the_augmentation_are_the_users(train):
    def doubled(logits, labels):
        return 2 * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    np.testing.assert_allclose(kernel(train(loss=doubled)), kernel(train("b", lr=0.2)), atol=1e-5)
    upside_down = train("c", augment=lambda images, key: images[:, ::-1])
    assert upside_down["result"]["accuracy"] <= 1 / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda logits, labels: jnp.mean(logits)}, "one loss for each example"),
        ({"augment": lambda images, key: np.asarray(images)}, "jax.numpy instead of NumPy"),
        ({"augment": ["flip", "spin"]}, "cannot be 'spin'"),
        ({"callbacks": [print]}, "onchip.Callback"),
        ({"recipe": RECIPE | {"sed": 1}}, "seed"),
    ],
)
def test_mistakes_are_named(train, options, message):
    with pytest.raises(onchip.InputError, match=message):
        train(**options)


def test_a_recipes_two_spellings_mean_the_same():
    def spelt(lr, batch, multipliers, ema):
        phase = RECIPE["phase"][0] | {ema: 0.9, "schedule": {lr: 0.1, batch: 8}}
        phase["optimizer"] = {"name": "sgd", multipliers: {"*": 2}}
        return load.load(RECIPE | {"phase": [phase]})

    usual = spelt("lr", "base_batch_size", "lr_multipliers", "ema_decay")
    assert usual == spelt("rate", "for_batch", "shares", "average")
    assert (usual.phase[0].ema_decay, usual.phase[0].schedule.base_batch_size) == (0.9, 8)
