"""Recipe files as people save, type and damage them."""

import json
import re
import tomllib

import pytest
from helpers import TINY_CNN
from hypothesis import given
from hypothesis import strategies as st

import onchip
from onchip.config import TrainConfig
from onchip.core.validation import from_dict, to_dict
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Recipe
from onchip.runtime.errors import InputError
from onchip.runtime.versions import FORMAT
from onchip.training.schedule import PhaseSchedule, schedule_phases

TEXTS = [TINY_CNN, *map(load.read, load.names())]
VALUE = re.compile(r'(?<== )("[^"]*"|[\w.+-]+|\[[^][{]*\])')
ODD = ["0", "-1", "0.5", "1e308", "5e-324", "nan", "inf", "true", '""', '"x"', "[]", "[0]", "[[]]"]
ODD += ["{}", "{a=1}", "2024-01-01", "07:30:00"]
ODD += ["9" * 30, "0x" + "f" * 5000, "[" * 100 + "]" * 100]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "mine.toml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load.load(str(path))

    return read


@pytest.mark.parametrize(
    "saved",
    [
        TINY_CNN.encode("utf-8-sig"),
        TINY_CNN.encode("utf-16"),
        TINY_CNN.replace("\n", "\r\n"),
        TINY_CNN.replace("\n", "\r"),
        TINY_CNN.replace("[[phase]]", "[phase]"),
        TINY_CNN.replace("steps = 24", "steps = 2.4e1"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "single brackets", "exponent"],
)
def test_another_way_to_save_it_reads_the_same(read, saved):
    assert read(saved) == read(TINY_CNN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"sgd"', "\u201csgd\u201d", "straight quotes"),
        ('"stack"', r'"C:\Users\me"', "single quotes"),
        ("shift = 1", "flip = True", "lower case"),
        ("rate = 0.05", "rate = 0,05", "decimal point"),
        ("rate = 0.05", "rate = .05", "digit before"),
        ("steps = 24", "steps = 2.5", "steps must be a whole number"),
        ("batch_size", "batchsize", "Did you mean 'batch_size'"),
        ("rate = 0.1", "rate = nan", "layers entry 3.rate must be a number"),
        ("rate = 0.1", "rate = 2024-01-01", "date"),
        ("steps = 24", "steps =\u00a024", "no-break"),
        (TINY_CNN, f"```toml{TINY_CNN}```", "backticks"),
        (TINY_CNN, "", "is empty"),
        ("shift = 1", "#" * 2**20, "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_slip_is_named(read, old, new, said):
    with pytest.raises(InputError, match=said):
        read(TINY_CNN.replace(old, new))


@pytest.mark.parametrize("name", ["", ".", "a" * 5000, "a\0b", "~nobody-at-all/r.toml"], ids=len)
def test_a_name_that_is_no_file(name):
    with pytest.raises(InputError, match="no recipe or file"):
        load.load(name)


def follow(read, content):
    """Whether a recipe is accepted. If so, it can be stored in run.json and read from there."""
    try:
        recipe = resolve.apply_config(read(content), TrainConfig(fine_tune=True), "cpu")
        resolve.preprocess_for(recipe.input, (8, 8, 3), None)
        schedules = schedule_phases(recipe.phase, 100, None)
    except InputError:
        return False
    for schedule in (one for one in schedules if isinstance(one, PhaseSchedule)):
        assert schedule.first < schedule.next_evaluation(schedule.first) <= schedule.last
    stored = json.dumps(to_dict(recipe), allow_nan=False)
    assert from_dict(Recipe, json.loads(stored), "run.json") == recipe
    return True


def test_every_sound_recipe_is_accepted_and_stored(read):
    assert all(follow(read, text) for text in TEXTS)


def test_a_printed_recipe_has_todays_format():
    for printed in onchip.recipe()["recipes"]:
        assert tomllib.loads(printed["toml"])["format"] == FORMAT


def test_only_a_released_recipe_may_have_the_released_keys(read):
    old = TINY_CNN.replace("{ lr =", "{ rate =")
    new = TINY_CNN.replace("{ rate =", "{ lr =")
    assert read(old) == read(f"format = 2\n{old}") == read(new) == read(f"format = 3\n{new}")
    for text, said in [
        (f"format = 3\n{old}", "schedule has the unknown key 'rate'"),
        (old.replace("{ rate =", "{ lr = 1, rate ="), "schedule has the unknown key 'rate'"),
        (f"format = 99\n{new}", "Upgrade onchip"),
        (f"format = '3'\n{new}", "format must be a whole number"),
    ]:
        with pytest.raises(InputError, match=said):
            read(text)


@given(text=st.sampled_from(TEXTS), value=st.sampled_from(ODD), data=st.data())
def test_any_value_anywhere(read, text, value, data):
    start, end = data.draw(st.sampled_from([found.span() for found in VALUE.finditer(text)]))
    follow(read, text[:start] + value + text[end:])


@given(text=st.sampled_from(TEXTS), added=st.binary(max_size=3), data=st.data())
def test_any_damage(read, text, added, data):
    content = text.encode(data.draw(st.sampled_from(["utf-8", "utf-8", "utf-16"])))
    at, lost = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 30, 9999]))
    follow(read, content[:at] + added + content[at + lost :])
