"""The step and the evaluator, below the library's surface."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written
from onchip.training.assemble import assemble

from onchip import config
from onchip.hardware.select import select
from onchip.inference import evaluate
from onchip.training import state
from onchip.training.context import Clock


@pytest.fixture
def setup(tmp_path):
    inputs = config.Inputs((stripes(96), stripes(37)), None, None, None, False, None)
    flags = config.flags(recipe=written(tmp_path / "r.toml", TINY_CNN))
    return assemble(inputs, flags, select("cpu"), Clock(0)).setup


def stepped(setup, lengths, **changes):
    phase_setup = setup.on_pixels(setup.schedules[0])
    first = state.fresh(phase_setup.schedule.phase, *setup.initial_variables(), 0, 0)._replace(
        **changes
    )
    programs = {length: phase_setup.lower(first, length).compile() for length in set(lengths)}
    phase_setup.loader.load()
    now, reports = state.to_device(first, setup.target.replicated), []
    for length in lengths:
        before = now
        now, report = programs[length](now, phase_setup.loader.window(0))
        assert before.params["conv1.kernel"].is_deleted(), "the state was not donated"
        reports.append(np.asarray(report))
    return state.to_host(now), np.concatenate(reports)


def test_a_long_dispatch_equals_its_single_steps(setup):
    (long, long_reports), (single, reports) = stepped(setup, [4]), stepped(setup, [1] * 4)
    assert long_reports == pytest.approx(reports, rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), long, single)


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
    evaluator = evaluate.Evaluator(setup.network, setup.to_input, setup.target, test)
    whole = setup.network.apply(*weights, setup.to_input(test.read(np.arange(37))[0]), None, False)[
        0
    ]
    for count in (1, 7, 8, 9, 37):
        batches = list(evaluator.batches(weights, test.take(np.arange(count))))
        assert np.concatenate([batch.rows for batch in batches]).tolist() == list(range(count))
        outputs = np.concatenate([batch.outputs for batch in batches])
        np.testing.assert_allclose(outputs, whole[:count], atol=1e-5)
