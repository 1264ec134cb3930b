"""Released files are upgraded as they are read. tests/stored checks that they still work."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onchip.runs import formats
from onchip.runs.folder import RunFolder
from onchip.runs.record import checked_record
from onchip.runs.upgrade import upgrade
from onchip.runtime.errors import InputError
from onchip.runtime.versions import FORMAT

STORED = Path(__file__).parents[1] / "stored"
RECORDS = sorted(STORED.glob("*/*/run.json"))
ODD = [None, True, 0, -1, 0.5, 10**400, "", "x", [], [0], [[]], {}, {"a": 1}]


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.parent.name)
def test_an_upgraded_record_is_stored_and_read_back_unchanged(path):
    record = RunFolder(path.parent).record()
    assert record["format"] == FORMAT > json.loads(path.read_bytes())["format"]
    assert checked_record(formats.dump_json(record), "run.json") == record
    assert not {"rate", "for_batch"} & set(record["settings"]["phase"][-1].get("schedule", ()))


def test_an_early_run_gains_its_task_and_its_interval():
    record = RunFolder(STORED / "2c4da03/rmsprop-finished").record()
    result = record["result"]
    assert (record["task"], record["teacher"], result["calibrated"]) == ("single", None, False)
    assert 0 < result["interval"]["low"] < result["accuracy"] <= result["interval"]["high"] <= 1


def test_a_checkpoints_names_are_upgraded_and_none_is_lost():
    folder = RunFolder(STORED / "ceaf551/single-interrupted")
    parts = {name.split("/")[1] for name in folder.newest_checkpoint().tensors}
    assert {"batch_stats", "ema", "params"} <= parts and not parts & {"statistics", "average"}
    header = {"format": 2, "best": {"step": 1, "accuracy": 0.5, "loss": 2.0}}
    tensors = {"best/statistics/norm.mean": 1, "state/params/average/statistics/w": 2}
    upgrade(header, "it", tensors)
    assert header["best"] == {"step": 1, "score": 0.5, "loss": 2.0}
    assert tensors == {"best/batch_stats/norm.mean": 1, "state/params/average/statistics/w": 2}


def places(value):
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@given(path=st.sampled_from(RECORDS), value=st.sampled_from(ODD), data=st.data())
def test_a_damaged_old_record_is_refused_by_name_or_can_be_stored(path, value, data):
    document = json.loads(path.read_bytes())
    found = list(places(document))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = copy.deepcopy(value)
    try:
        record = checked_record(json.dumps(document).encode(), "run.json")
    except InputError as error:
        assert error.cause.startswith("run.json") and error.fix
    else:
        assert checked_record(formats.dump_json(record), "run.json") == record
