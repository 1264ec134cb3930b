"""The step and the evaluator, below the library's surface."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written
from small_models import stored

from onchip.config import TrainConfig
from onchip.data.augment import to_input
from onchip.data.batches import to_host
from onchip.hardware.select import select
from onchip.inference import evaluate
from onchip.pipeline.prepare import build_setup
from onchip.recipes.recipe import Optimizer
from onchip.training.optim import matching, transformation
from onchip.training.setup import PhaseSetup
from onchip.training.trainer import on_devices

pytestmark = pytest.mark.slow


@pytest.fixture
def setup(tmp_path):
    recipe = written(tmp_path / "r.toml", TINY_CNN)
    return build_setup(TrainConfig(data=(stripes(96), stripes(37)), recipe=recipe), select("cpu"))


def stepped(setup, lengths, **changes):
    phase = PhaseSetup(setup, setup.schedules[0])
    first = phase.step.new_state(setup.initial_variables(), 0, 0)._replace(**changes)
    state = on_devices(first, setup.target, phase.step.lower_init().compile())
    programs = {length: phase.lower(length).compile() for length in set(lengths)}
    phase.loader.load()
    now, reports = state, []
    for length in lengths:
        before = now
        now, report = programs[length](now, phase.loader.block(0))
        assert before.params["conv1.kernel"].is_deleted(), "the state was not donated"
        reports.append(np.asarray(report))
    return to_host(now), np.concatenate(reports)


def test_a_long_dispatch_equals_its_single_steps(setup):
    (long, long_reports), (single, reports) = stepped(setup, [4]), stepped(setup, [1] * 4)
    assert long_reports == pytest.approx(reports, rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), long, single)


STEP_ON_TWO_DEVICES = """
import sys
import numpy as np
from onchip.config import TrainConfig
from onchip.hardware.select import select
from onchip.pipeline.prepare import build_setup
from onchip.training.setup import PhaseSetup

data = np.random.default_rng(0).integers(0, 255, (12, 10, 12, 3), np.uint8), [0, 1] * 6
flags = {"fine_tune": True, "augment": "none", "drop_classes": True}
config = TrainConfig(data=data, model=sys.argv[1], **flags)
setup = build_setup(config, select("cpu", count=2))
print(PhaseSetup(setup, setup.schedules[-1]).lower(1).compile().as_text())
"""


@pytest.mark.parametrize("model", ["mobilenetv4", "vit"])
def test_no_sum_across_cpu_devices_is_inside_a_call_or_loop(model, tmp_path):
    """There, devices could take them in different orders and wait for each other forever."""
    command = [sys.executable, "-c", STEP_ON_TWO_DEVICES, stored(tmp_path, model)]
    program = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    summing = [part.split()[0] for part in program.split("\n\n") if " all-reduce(" in part]
    assert summing == ["ENTRY"]


def test_float16_skips_overflowing_updates_until_the_scale_fits(setup):
    half = dataclasses.replace(setup, target=dataclasses.replace(setup.target, precision="float16"))
    after, reports = stepped(half, [1] * 24, loss_scale=np.float32(2**24))
    assert 0 < after.updates < after.step == 24
    assert after.loss_scale < 2**22 and reports[-1, 0] < reports[0, 0] / 2
    assert all(np.isfinite(w).all() and w.dtype == np.float32 for w in after.params.values())


@pytest.mark.parametrize("batch_size", [8, 64])
def test_every_image_is_scored_exactly_once(setup, monkeypatch, batch_size):
    monkeypatch.setattr(evaluate, "batch_size_for", lambda *_: batch_size)
    test, weights = setup.stores["test"], setup.initial_variables()
    evaluator = evaluate.Evaluator(setup.network, setup.card.preprocess, setup.target, 37)
    inputs = to_input(test.read(np.arange(37)).pixels, setup.card.preprocess)
    whole = setup.network.apply(*weights, inputs, None, False)[0]
    for count in (1, 7, 8, 9, 37):
        batches = list(evaluator.run(weights, test.take(np.arange(count))))
        assert np.concatenate([batch.rows for batch in batches]).tolist() == list(range(count))
        outputs = np.concatenate([batch.values for batch in batches])
        np.testing.assert_allclose(outputs, whole[:count], atol=1e-5)


def test_a_share_of_the_start_stays_in_the_saved_weights(setup):
    setup = dataclasses.replace(setup, recipe=setup.recipe.with_last_pixel_phase(start_share=0.25))
    (start, _), (after, _) = setup.initial_variables(), stepped(setup, [1] * 3)
    for name, weight in after.variables[0].items():
        np.testing.assert_allclose(
            weight, 0.25 * start[name] + 0.75 * after.params[name], atol=1e-6
        )
    assert not np.allclose(after.params["conv1.kernel"], start["conv1.kernel"])


def test_the_rate_decays_with_each_block_before_the_last():
    rates = {"blocks.11.mlp.gain": 1, "blocks.9.mlp.gain": 0.25, "positions": 0.5**12}
    rates |= {"norm.bias": 1, "members.1.blocks.2.mlp.gain": 1, "members.1.patches.kernel": 0.125}
    ones = dict.fromkeys(rates, np.float32(1))
    rule = transformation(Optimizer(name="sgd", layer_decay=0.5), 1.0, 0, ())
    changes, _ = rule.update(ones, rule.init(ones), ones)
    assert {name: -float(change) for name, change in changes.items()} == rates
    assert matching(rates, ["*.gain", "!members.*"], "trainable") == list(rates)[:2]
