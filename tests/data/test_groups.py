"""Related images stay on one side of the split, and unrelated ones are not grouped."""

import re
import shutil
import uuid

import numpy as np
import pytest
from data.making import SMALL, encoded, folder, paths, scene
from helpers import stripes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import onchip
from onchip.data import duplicates
from onchip.data.groups import find_groups
from onchip.data.prepare import StoredSplits, prepare
from onchip.data.seen import Seen
from onchip.data.signatures import Signatures
from onchip.data.sources import open_data

SOURCES = 24


def shot(source, number):
    """Too unlike the other shots of its source to be grouped without a name."""
    return encoded(Image.blend(scene(source), scene(1000 + 10 * source + number), 0.5))


def frame(source, number):
    """Of a slow pan, with noise."""
    view = scene(source, (96, 96)).crop((2 * number, number, 64 + 2 * number, 64 + number))
    noise = np.random.default_rng([source, number]).normal(0, 4, (64, 64, 3))
    return encoded(Image.fromarray(np.uint8(np.clip(view + noise, 0, 255))), "JPEG")


def turned(source, number):
    copy = scene(source, (48, 48)).transpose(Image.Transpose((source + 2 * number) % 7))
    return encoded(ImageEnhance.Brightness(copy).enhance(1 - 0.05 * number), "JPEG")


def unrelated(source, number):
    return encoded(scene(10 * source + number))


def token(source, number):
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{source}/{number}")


def written(top, name, picture, each=4, split=lambda source, number: ""):
    """Writes SOURCES sources in two classes, and returns the source of each path."""
    files = {
        f"{split(s, n)}{'ab'[s % 2]}/{name(s, n)}": (s, n)
        for s in range(SOURCES)
        for n in range(each)
    }
    folder(top, {path: picture(*place) for path, place in files.items()})
    return {str(top / path): source for path, (source, _) in files.items()}


def sides(top, sources, **options):
    stores = prepare(open_data(top), SMALL, **options).stores
    return {name: {sources[path] for path in paths(store)} for name, store in stores.items()}


def anonymous(source, number):
    return f"{token(source, number).hex}.jpg"


def roboflow(source, number):
    return f"IMG_{source}_jpg.rf.{token(source, number).hex}.jpg"


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        (roboflow, shot),
        (lambda s, n: f"a_original_{s}.png_{token(s, n)}.png", shot),
        (lambda s, n: f"{s}{('', '_flipLR', '_aug_3', '-rot90')[n]}.png", shot),
        (lambda s, n: f"{('', 'Copy of ', 'aug2_', 'flipped-')[n]}DSC{s}.png", shot),
        (lambda s, n: f"{s}{('', ' copy', ' copy 2', ' - Copy (3)')[n]}.png", shot),
        (lambda s, n: f"{token(s, 0).hex[:8]}_frame{n:04}.png", shot),
        (lambda s, n: f"{n}_Patient{s}.png", shot),
        (lambda s, n: f"XR-{s:03}-{n}.png", shot),
        (lambda s, n: f"plant-{s // 2}/{n}.png", shot),
        (lambda s, n: f"{s}/side{n % 2}/{n}.png", shot),
        (anonymous, frame),
        (anonymous, turned),
    ],
)
def test_a_group_stays_on_one_side(tmp_path, said, name, picture):
    sources = written(tmp_path, name, picture)
    found = sides(tmp_path, sources)
    assert not found["train"] & found["val"]
    # A plant's folders in the two classes may also count as one group.
    assert re.search(f"96 images form (24{'|12' * ('plant' in name(0, 0))}) groups", said())
    found = sides(tmp_path, sources, group_by="none")
    assert found["train"] & found["val"]
    assert "groups" not in said()


def subclass(source, number):
    return encoded(Image.blend(scene(source % 4), scene(1000 + 10 * source + number), 0.5))


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        (lambda s, n: f"img ({4 * s + n}).png", unrelated),
        (lambda s, n: f"black_rot_{s}{n}.png" if s % 2 else f"{s}{n}.png", subclass),
        (lambda s, n: f"frame_{4 * s + n}.png", unrelated),
        (lambda s, n: f"{s}_{n}.png", unrelated),
        (lambda s, n: f"{s:03}/{n}.png", unrelated),
        (lambda s, n: f"patient{s}_{n}.png", unrelated),
        (lambda s, n: f"image_jpg.rf.{token(s, n).hex}.jpg", unrelated),
        (lambda s, n: f"{('pug', 'manx', 'collie', 'bengal')[s % 4]}/{s}{n}.png", subclass),
        (lambda s, n: f"{s % 4}/{s}{n}.png", subclass),
    ],
)
def test_numbers_shards_and_subclasses_are_no_groups(tmp_path, said, name, picture):
    written(tmp_path, name, picture)
    groups = prepare(open_data(tmp_path), SMALL).groups
    assert len(np.unique(np.concatenate(list(groups.values())))) == 4 * SOURCES
    assert "group" not in said()


def test_look_alikes_are_no_groups_but_their_copies_are(tmp_path):
    def scan(number):
        return Image.blend(scene(0, (64, 64)), scene(1 + number, (64, 64)), 0.08)

    files = {f"train/{n % 2}/{n}.png": encoded(scan(n)) for n in range(80)}
    files |= {f"test/{n % 2}/{n}.jpg": encoded(scan(n), "JPEG", quality=95) for n in range(78, 90)}
    train = prepare(open_data(folder(tmp_path, files)), SMALL).stores["train"]
    assert set(paths(train)) == {str(tmp_path / f"train/{n % 2}/{n}.png") for n in range(78)}


def test_features_show_groups_that_thumbnails_do_not(tmp_path):
    sources = written(tmp_path, anonymous, unrelated)
    random = np.random.default_rng(0)
    centres = random.normal(size=(SOURCES, 64))

    def features(store):
        own = centres[[sources[path] for path in paths(store)]]
        return np.float32(own + 0.3 * random.normal(size=own.shape))

    found = sides(tmp_path, sources, features=features)
    assert not found["train"] & found["val"]


def test_given_splits_lose_the_training_images_that_they_share(tmp_path, said):
    sources = written(
        tmp_path, roboflow, shot, split=lambda s, n: "train/" if n or s > 7 else "val/"
    )
    assert sides(tmp_path, sources) == {"train": set(range(8, SOURCES)), "val": set(range(8))}
    assert "Leaving out 24 of the 88 train images" in said()
    assert sides(tmp_path, sources, group_by="none")["train"] == set(range(SOURCES))
    kinds = [problem["kind"] for problem in onchip.check(tmp_path)["problems"]]
    assert kinds == ["duplicate_across_splits"] * 8


def test_a_small_class_keeps_its_training_images_and_the_score_loses_their_copies(tmp_path):
    files = {f"train/{n % 2}/{n}.png": encoded(scene(n)) for n in range(12)}
    files |= {f"test/{n % 2}/{n}.png": encoded(scene(n)) for n in range(10, 50)}
    stores = prepare(open_data(folder(tmp_path, files)), SMALL).stores
    assert (len(stores["train"]), len(stores["test"])) == (12, 38)


def test_numbering_that_starts_again_in_each_split_is_no_leak(tmp_path):
    def name(source, number):
        return f"plant-{source % 12}/{number}.png"

    sources = written(tmp_path, name, shot, split=lambda s, n: "train/" if s < 12 else "test/")
    assert sides(tmp_path, sources) == {"train": set(range(12)), "test": set(range(12, SOURCES))}


def test_splits_that_share_every_group_are_divided_anew(tmp_path, said):
    sources = written(tmp_path, anonymous, frame, split=lambda s, n: "train/" if n else "test/")
    found = sides(tmp_path, sources)
    assert (len(found["train"]), len(found["test"])) == (18, 6)
    assert not found["train"] & found["test"]
    assert "divided anew" in said()


def test_a_single_clip_for_each_class_is_split_with_a_warning(tmp_path, said):
    files = {f"{c}/take{c}_frame{n}.jpg": frame(c, n) for c in range(2) for n in range(10)}
    assert len(prepare(open_data(folder(tmp_path, files)), SMALL).stores["val"]) == 4
    assert "single source" in said()


@pytest.mark.parametrize("given", [False, True])
def test_the_images_that_choose_are_not_the_scored_ones(tmp_path, given):
    def split(source, number):
        return ("train/" if source < 16 else "val/") if given else ""

    sources = written(tmp_path, roboflow, shot, split=split)
    plain, found = sides(tmp_path, sources), sides(tmp_path, sources, val_chooses=True)
    assert found["train"] == plain["train"]
    assert found["val"] | found["test"] == plain["val"]
    assert not found["val"] & found["test"]
    assert len(plain["val"]) / 2 <= len(found["test"]) < len(plain["val"])


def test_a_val_split_that_repeats_test_does_not_choose(tmp_path):
    sources = written(tmp_path, roboflow, shot, split=lambda s, n: "train/" if s < 20 else "test/")
    shutil.copytree(tmp_path / "test", tmp_path / "val")
    found = sides(tmp_path, sources, need_val=True, val_chooses=True)
    assert found["test"] == {20, 21, 22, 23}
    assert sum(map(len, found.values())) == len(set.union(*found.values())) == SOURCES


@pytest.mark.parametrize("chooses", [False, True])
def test_nothing_that_an_earlier_model_saw_is_scored(tmp_path, said, chooses):
    old = written(tmp_path / "old", roboflow, shot, each=2)
    earlier = prepare(open_data(tmp_path / "old"), SMALL, val_chooses=True)
    seen = Seen(earlier.signatures["train"], earlier.signatures["val"], ("runs/1",))
    new = written(tmp_path / "new", lambda s, n: roboflow(s, n + 2), lambda s, n: shot(s, n + 2))
    found = sides(tmp_path / "new", new, seen=seen, seed=5, val_chooses=chooses)
    assert found["test" if chooses else "val"] == {old[p] for p in paths(earlier.stores["test"])}
    held = Signatures.join([earlier.signatures["val"], earlier.signatures["test"]])
    prepare(open_data(tmp_path / "new"), SMALL, seen=Seen(seen.trained, held), val_chooses=chooses)
    assert "chose its epoch or thresholds on all" in said()
    everything = Seen(Signatures.join(list(earlier.signatures.values())), runs=("runs/1",))
    with pytest.raises(onchip.InputError, match="runs/1 has seen every one"):
        prepare(open_data(tmp_path / "new"), SMALL, seen=everything, val_chooses=chooses)


@pytest.mark.parametrize("held", ["", "val/", "test/"])
def test_stored_splits_are_restored_whatever_would_be_chosen_now(tmp_path, held):
    def split(source, number):
        return held and (held if source < 8 and number < 2 else "train/")

    written(tmp_path, roboflow, shot, split=split)
    first = prepare(open_data(tmp_path), SMALL, need_val=True, val_chooses=True)
    ids = {name: store.ids() for name, store in first.stores.items()}
    stored = StoredSplits(first.fingerprint, ids, {})
    again = prepare(open_data(tmp_path), SMALL, seed=1, group_by="none", stored=stored)
    assert {name: paths(store) for name, store in again.stores.items()} == {
        name: paths(store) for name, store in first.stores.items()
    }


def test_signatures_survive_being_stored(tmp_path):
    written(tmp_path, lambda s, n: f"{s}/é{n}.png", shot, each=2)
    for data in (tmp_path, stripes(30)):
        before = prepare(open_data(data), SMALL).signatures["train"]
        after = Signatures.from_tensors(before.tensors())
        assert all(np.array_equal(vars(after)[name], own) for name, own in vars(before).items())


def test_a_large_set_is_searched_in_cells(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_EXACT", 100)
    monkeypatch.setattr(duplicates, "CELL_IMAGES", 50)
    random = np.random.default_rng(0)
    originals = random.integers(2, 254, (400, 192))
    thumbnails = np.uint8([*originals, *(originals + random.integers(-1, 2, originals.shape))])
    images = Signatures.of_ids(random.integers(2**63, size=800).astype(np.uint64))
    images = Signatures(**vars(images) | {"thumbnails": thumbnails})
    numbers = find_groups({"train": images}).numbers["train"]
    assert (numbers[:400] == numbers[400:]).all()
    assert len(np.unique(numbers)) == 400


@settings(deadline=None)
@given(st.lists(st.text("ab01_-./ (copy)frame", max_size=14), min_size=1, max_size=30))
def test_any_names_give_the_same_groups_in_any_order(names):
    count, random = len(names), np.random.default_rng(0)
    images = Signatures.of_ids(random.permutation(count).astype(np.uint64))
    thumbnails = random.integers(256, size=(count, 192), dtype=np.uint8)
    images = Signatures(
        **vars(images) | {"paths": np.array(names, object), "thumbnails": thumbnails}
    )
    forward, backward = (
        find_groups({"train": images.take(np.arange(count)[::step])}).numbers["train"][::step]
        for step in (1, -1)
    )
    assert np.array_equal(forward, backward)
