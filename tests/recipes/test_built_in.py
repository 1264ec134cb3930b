"""The built-in recipes, and the choice among them."""

import types

import jax
import numpy as np
import pytest

from onchip.config import TrainConfig
from onchip.models.network import forward_flops
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.recipes import load, resolve
from onchip.runs.model import ModelCard
from onchip.runtime.classes import ImageClass
from onchip.training.optim import matching

GREY, COLOUR = (28, 28, 1), (32, 32, 3)


def network(name, shape=GREY, classes=10, **options):
    recipe = resolve.apply_config(load.load(name), TrainConfig(), "cpu")
    card = ModelCard(
        architecture=recipe.model.architecture,
        options=recipe.model.options | options,
        head=recipe.model.two_class_head if classes == 2 else "logits",
        classes=tuple(ImageClass.of(str(number)) for number in range(classes)),
        preprocess=resolve.preprocess_for(recipe.input, shape, None),
    )
    return build(card, Compute(plain=True))


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        ("mnist-mlp", 10, 407_050),
        ("mnist-lenet", 10, 1_663_370),
        ("mnist-summaries", 10, 397_510),
        ("fashion-cnn", 10, 1_619_470 - 386),  # Keras also counts 386 moving statistics.
        ("photos-cnn", 2, 2_998_913),
    ],
)
def test_the_classic_recipes_have_their_tutorials_weights(name, classes, count):
    assert sum(shape.size for shape in network(name, classes=classes).shapes[0].values()) == count


@pytest.mark.parametrize(
    "name", [n for n in load.names() if n != "keras" and load.load(n).model.architecture]
)
def test_every_pattern_in_a_recipe_names_a_weight(name):
    names = network(name, COLOUR).shapes[0]
    for phase in load.load(name).phase:
        assert matching(
            names, [*phase.trainable, *phase.optimizer.lr_multipliers, *phase.loss.l2_on], name
        )


@pytest.mark.parametrize(
    ("builtin", "shape", "names", "platform", "expected"),
    [
        ("mnist", GREY, "01", "cpu", "mnist-fast"),
        ("fashion-mnist", GREY, "ab", "gpu", "fashion-fast"),
        (None, COLOUR, resolve.CIFAR10_CLASSES, "cpu", "cifar10-fast"),
        ("cifar10", COLOUR, resolve.CIFAR10_CLASSES, "tpu", "cifar10-94"),
        (None, GREY, "bd", "cpu", "small-fast"),
        (None, None, "ab", "cpu", "finetune"),
    ],
)
def test_the_default_recipe_suits_the_data(builtin, shape, names, platform, expected):
    classes = [ImageClass.of(name) for name in names]
    data = types.SimpleNamespace(builtin=builtin, image_shape=shape, classes=classes)
    data.splits = {"train": range(50_000)}
    assert resolve.choose(data, TrainConfig(), platform)[0] == expected


def test_few_small_images_get_pretrained_features_unless_they_are_tiny_or_from_scratch():
    def chosen(side, names=(), **flags):
        classes = [ImageClass.of(name) for name in names]
        data = types.SimpleNamespace(builtin=None, image_shape=(side, side, 3), classes=classes)
        data.splits = {"train": range(200)}
        return resolve.choose(data, TrainConfig(**flags), "cpu")[0]

    assert chosen(64) == chosen(28) == chosen(32, resolve.CIFAR10_CLASSES) == "finetune"
    assert chosen(8) == chosen(64, from_scratch=True) == "small-fast"


@pytest.mark.parametrize(
    ("platform", "images", "flags", "size", "phases"),
    [
        ("cpu", 200, {}, 224, 1),
        ("gpu", 200, {}, 224, 1),
        ("cpu", 200, {"fine_tune": True}, 224, 2),
        ("cpu", 50_000, {}, 140, 1),
        ("gpu", 50_000, {}, 224, 2),
    ],
)
def test_the_photo_recipe_suits_the_amount_of_data(platform, images, flags, size, phases):
    recipe = resolve.apply_config(load.load("finetune"), TrainConfig(**flags), platform, images)
    assert (recipe.input.size, len(recipe.phase)) == (size, phases)
    assert recipe.phase[0].choose_features and recipe.phase[0].all_images == (phases == 1)


@pytest.mark.parametrize("name", ["mnist-fast", "small-fast"])
def test_digits_and_letters_are_never_mirrored(name):
    recipe = load.load(name)
    assert not recipe.augment.flip and "mirror" not in recipe.model.options.get("views", ())


def test_views_average_the_logits_and_do_not_count_as_training_work():
    plain, mirrored = network("small-fast"), network("small-fast", views=["mirror"])
    weights = plain.init(0)
    images = np.random.default_rng(0).normal(size=(3, *GREY)).astype(np.float32)

    def logits(net, x):
        return jax.jit(lambda x: net.apply(*weights, x, None, False)[0])(x)

    both = logits(plain, np.concatenate([images, images[:, :, ::-1]]))
    np.testing.assert_allclose(logits(mirrored, images), (both[:3] + both[3:]) / 2, atol=1e-4)
    assert forward_flops(mirrored, GREY) == forward_flops(plain, GREY)


def test_flops_are_two_for_each_multiply_add():
    assert forward_flops(network("mnist-mlp"), GREY) == 2 * (784 * 512 + 512 * 10)
