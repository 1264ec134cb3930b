"""What `train` promises, through the library."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import TINY_CNN, command_json, stripes, stripes_file, written

import onchip
from onchip.config import TrainConfig
from onchip.hardware.select import select
from onchip.pipeline.prepare import build_setup
from onchip.runs.folder import RunFolder

pytestmark = pytest.mark.slow

DATA = stripes(96), stripes(30, seed=1)
MLP = """
[model]
architecture = "stack"
options.layers = [{ type = "batch_norm" }, { type = "dense", units = 8, activation = "relu" }]

[[phase]]
steps = 24
batch_size = 16
optimizer = { name = "sgd" }
schedule = { rate = 0.1 }
"""


@pytest.fixture
def train(tmp_path):
    def run(recipe=TINY_CNN, data=DATA, **flags):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        file = written(tmp_path / "recipe.toml", recipe)
        return onchip.train(data, recipe=file, **{"out": out, "device": "cpu"} | flags)

    return run


def weights(record, tmp_path):
    model = RunFolder(tmp_path / record["path"]).model()
    return model.params | model.state


def test_a_run_learns_and_its_record_keeps_the_contract(train, tmp_path):
    record = train()
    assert record["result"]["split"] == "test" and record["result"]["accuracy"] == 1
    assert (record["format"], record["status"], record["steps"]) == (3, "finished", 24)
    assert record["classes"] == ["0", "1", "2"]
    assert [record["data"][key] for key in ("train", "val", "test", "skipped")] == [96, 0, 30, []]
    assert (record["receipt"]["platform"], record["receipt"]["device_count"]) == ("cpu", 1)
    parts = [v for k, v in record["timing"].items() if k not in ("total_s", "images_per_s")]
    assert sum(parts) == pytest.approx(record["timing"]["total_s"])
    stored = json.loads((tmp_path / "run0" / "run.json").read_text())
    assert stored | {"path": record["path"]} == record


def test_the_seed_alone_decides_the_weights(train, tmp_path):
    first, again, other = (weights(train(seed=seed), tmp_path) for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first["conv1.kernel"], other["conv1.kernel"])


def test_eight_simulated_devices_agree_with_one(train, tmp_path):
    # Five test images: fewer than the devices.
    data = stripes_file(tmp_path / "data.npz", test=5)
    one = train(data=data)
    flags = "--recipe", tmp_path / "recipe.toml", "--device", "cpu", "--devices", 8
    eight = command_json("train", data, *flags, "--out", tmp_path / "eight")
    assert eight["receipt"]["device_count"] == 8 and eight["result"]["count"] == 5
    assert eight["result"].pop("interval") == one["result"].pop("interval")
    assert eight["result"] == pytest.approx(one["result"], abs=1e-4)
    for name, value in weights(one, tmp_path).items():
        np.testing.assert_allclose(weights(eight, tmp_path)[name], value, atol=1e-4)


def test_a_batch_taken_in_parts_gives_the_same_weights(train, tmp_path):
    recipe = MLP.replace('{ type = "batch_norm" }, ', "") + "loss = { l2 = 0.01 }"
    whole, parts = (weights(train(recipe, accumulate=n), tmp_path) for n in (1, 4))
    for name in whole:
        np.testing.assert_allclose(parts[name], whole[name], atol=1e-5)


def test_a_training_set_smaller_than_a_batch_trains(train):
    record = train(MLP, data=(stripes(6), DATA[1]), epochs=20)
    assert record["steps"] == 20 and record["result"]["accuracy"] > 0.9


def test_batch_norm_statistics_are_right_after_one_step(train, tmp_path):
    images, labels = stripes(16)
    found = weights(train(MLP, data=((images, labels), DATA[1]), max_steps=1), tmp_path)
    assert found["batch_norm1.mean"] == pytest.approx((images / 255).mean(), rel=1e-4)
    assert found["batch_norm1.variance"] == pytest.approx((images / 255).var(), rel=1e-3)


def test_a_changing_rate_never_recompiles(train, tmp_path):
    compiles = []

    def count(event, duration, **details):
        compiles.append(event) if event.endswith("backend_compile_duration") else None

    def compiled_by(**flags):
        compiles.clear()
        train(**flags)
        return len(compiles)

    train(max_steps=2)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        # After two steps there are mistakes, whose heat maps take one more program.
        assert compiled_by(max_steps=2) >= compiled_by() > 0
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    rates = [row["rate"] for row in RunFolder(tmp_path / "run2").metrics() if "rate" in row]
    assert len(set(rates)) > 20


def test_a_loss_that_is_not_finite_stops_the_run_by_step(train, tmp_path):
    with pytest.raises(onchip.OnchipError, match=r"(?s)diverged.*at step \d+.*--lr"):
        train(MLP, lr=1e30)
    run = RunFolder(tmp_path / "run0")
    assert run.record()["status"] == "failed"
    assert not (run.path / "model.safetensors").exists()


def test_a_result_at_chance_level_warns(train):
    blank = np.zeros_like(DATA[0][0]), DATA[0][1]
    notes = train(MLP, data=(blank, (blank[0][:30], blank[1][:30])), group_by="none")["notes"]
    assert any("chance level" in note for note in notes)


def test_the_best_epoch_is_chosen_on_val_and_never_on_test(train, tmp_path):
    record = train(MLP + "evaluate_every = 4\n[validation]\nkeep_best = true\ncalibrate = true")
    assert record["data"]["val"] > 0 and record["data"]["train"] + record["data"]["val"] == 96
    rows = RunFolder(tmp_path / "run0").metrics()
    scored = [row for row in rows if row["split"] != "train"]
    assert {row["split"] for row in scored} == {"val"}
    best = max(scored, key=lambda row: (row["accuracy"], -row["loss"]))
    assert (record["result"]["split"], record["result"]["step"]) == ("test", best["step"])


def test_an_earlier_run_goes_on_with_a_new_class(train, tmp_path):
    (images, labels), test = DATA
    first = train(MLP, data=((images[labels < 2], labels[labels < 2]), stripes(8, classes=2)))
    second = train(MLP, model=first["path"], data=((images, labels), test))
    assert second["classes"] == ["0", "1", "2"] and second["result"]["accuracy"] > 0.9


def test_the_finetune_recipe_fits_features_and_then_crops_larger_pictures(train, tmp_path):
    start = train()["path"]
    photos = stripes(60, side=24), stripes(9, side=24, seed=1)
    flags = {"model": start, "recipe": "finetune", "fine_tune": True, "epochs": 1, "device": "cpu"}
    record = onchip.train(photos, out=tmp_path / "tuned", **flags)
    assert [phase["inputs"] for phase in record["settings"]["phase"]] == ["features", "pixels"]
    assert record["model"]["input"] == [8, 8, 1] and record["result"]["accuracy"] == 1


def test_minutes_fine_tunes_a_convolutional_network_on_a_small_set(train):
    flags = {"model": train()["path"], "recipe": "finetune", "minutes": 5}
    setup = build_setup(TrainConfig(data=DATA, **flags), select("cpu"))
    assert [phase.inputs for phase in setup.recipe.phase] == ["features", "pixels"]


def test_a_flax_module_trains_without_a_recipe_at_its_own_size(tmp_path):
    class Net(nnx.Module):
        def __init__(self):
            self.out = nnx.Linear(70, 3, rngs=nnx.Rngs(0))

        def __call__(self, images):
            return self.out(images.mean((2, 3)))

    data = stripes(30, side=70), stripes(9, side=70, seed=1)
    record = onchip.train(data, model=Net(), out=tmp_path / "run", device="cpu")
    assert (record["recipe"], record["result"]["accuracy"]) == ("any-model", 1)


def test_an_out_that_holds_a_run_is_left_as_it_is(train, tmp_path):
    train(MLP, out=tmp_path / "kept")
    before = {p: p.read_bytes() for p in (tmp_path / "kept").rglob("*") if p.is_file()}
    with pytest.raises(onchip.InputError, match="--resume"):
        train(MLP, out=tmp_path / "kept")
    assert before == {p: p.read_bytes() for p in (tmp_path / "kept").rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"recipe": "mnist-lennet"}, "Did you mean 'mnist-lenet'"),
        ({"model": "resnet81"}, "Did you mean 'resnet18'"),
        ({"epochs": 0}, "above 0"),
        ({"epochs": float("nan")}, "must be a number"),
        ({"batch_size": -1}, "from 1 to"),
        ({"lr": 0}, "above 0"),
        ({"seed": -1}, "from 0 to"),
        ({"val": 1.5}, "between 0 and 1"),
        ({"image_size": 0}, "from 1 to"),
        ({"image_size": 2}, "too small"),
        ({"precision": "bfloat16"}, "CPU has no fast"),
        ({"augment": "flop"}, "Did you mean 'flip'"),
        ({"device": "cuda"}, "Choose from"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing_behind(tmp_path, flags, words):
    with pytest.raises(onchip.InputError, match=words):
        onchip.train(DATA, **{"out": tmp_path / "run", "device": "cpu"} | flags)
    assert list(tmp_path.iterdir()) == []
