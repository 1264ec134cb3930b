"""Fixes files, as the page saves them and as people edit them."""

import numpy as np
import pytest
from PIL import Image

from onchip.data.fixes import apply_fixes
from onchip.data.sources import open_data
from onchip.runtime import notes
from onchip.runtime.errors import InputError

HEADER = "path,action,label,was\n"
FILES = [f"{s}/{c}/{n}.png" for s in ("train", "test") for c in ("cat", "dög") for n in (1, 2)]


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    top = tmp_path_factory.mktemp("fixes") / "pets"
    for shade, name in enumerate(FILES):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(top / name)
    return top


@pytest.fixture
def apply(pets, tmp_path):
    def run(text, data=None, encoding="utf-8", **options):
        (tmp_path / "fixes.csv").write_bytes(text.encode(encoding))
        fixed, record = apply_fixes(
            open_data(pets if data is None else data, **options), tmp_path / "fixes.csv"
        )
        value = fixed.label_space.value
        return {split: list(map(value, e.labels)) for split, e in fixed.splits.items()}, record

    return run


CLEAN = (
    HEADER + "train/cat/1.png,relabel,dög,cat\ntrain/dög/2.png,drop,,dög\ntest/cat/1.png,keep,,\n"
)
FIXED = {"train": ["dög", "cat", "dög"], "test": ["cat", "cat", "dög", "dög"]}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("/", "\\"), "utf-16"),
        ("My fixes,,,\n\n" + CLEAN.replace("relabel,dög", " Relabel , DO\u0308G"), "utf-8"),
        (CLEAN + CLEAN, "utf-8"),
        (CLEAN.replace("train/", "C:/old place/pets/train/"), "utf-8"),
    ],
)
def test_a_file_gives_the_same_data_however_it_was_saved(apply, text, encoding):
    labels, record = apply(text, encoding=encoding)
    assert labels == FIXED and record["digest"] == apply(CLEAN)[1]["digest"]
    assert (record["relabelled"], record["dropped"], record["kept"]) == (1, 1, 1)
    assert record["lines"][1] == {
        "path": "train/cat/1.png",
        "action": "relabel",
        "label": "dög",
        "was": "cat",
    }


def test_a_line_about_one_split_never_changes_the_same_name_in_another(apply, pets):
    with notes.collect() as said:
        labels, record = apply(CLEAN.replace("keep", "drop"), pets / "train")
    assert list(labels.values()) == [FIXED["train"]]
    assert record["not_found"] == ["test/cat/1.png"] and "test/cat/1.png" in " ".join(said)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.png,cat\n", "no header with the columns path and action"),
        (HEADER + "train/cat/1.png,remove,,\n", "Line 2 .* has the action 'remove'"),
        (HEADER + "train/cat/1.png,relabel,dgö,\n", "'dgö', which is not a class"),
        (HEADER + "train/cat/1.png,relabel,,cat\n", "'', which is not a class"),
        (HEADER + "train/cat/1.png,keep,dög,cat\n", "Change the action to relabel"),
        (HEADER + "train/cat/1.png,drop,,dög\n", "was 'dög', but the data says 'cat'"),
        (HEADER + "cat/1.png,drop,,\n", "could be train/cat/1.png or test/cat/1.png"),
        (HEADER + "a.png,drop,,\n", "has none of the images"),
        (CLEAN + "train/cat/1.png,drop,,\n", "Line 5 .* contradicts"),
        (HEADER + "".join(f"{name},drop,,\n" for name in FILES), "drop every image"),
    ],
)
def test_a_wrong_line_is_named(apply, text, message):
    with pytest.raises(InputError, match=message):
        apply(text)


def test_several_labels_and_numbers(apply, pets):
    rows = zip(FILES[:3], ("a;b", "b", "c"), (1.25, -2, 3), strict=True)
    table = pets / "labels.csv"
    table.write_text("file,tags,size\n" + "".join(f"{f},{t},{n}\n" for f, t, n in rows), "utf-8")
    try:
        text = HEADER + f"{FILES[0]},relabel,,b;a\n{FILES[1]},relabel,c; a,b\n"
        assert apply(text, table, label="tags")[0] == {"train": [[], ["a", "c"], ["c"]]}
        text = HEADER + f'{FILES[0]},relabel,"-0,5",1.3\n'
        assert apply(text, table, label="size", task="number")[0] == {"train": [-0.5, -2, 3]}
        with pytest.raises(InputError, match="'1,250', which is not a plain number"):
            apply(text.replace("-0,5", "1,250"), table, label="size", task="number")
    finally:
        table.unlink()


def test_arrays_are_fixed_by_row_and_are_not_changed(apply):
    labels = np.array([0, 1, 0, 1], np.int32)
    data = np.zeros((4, 8, 8), np.uint8), labels
    assert apply(HEADER + "train/0,drop,,0\ntrain/2,relabel,1,0\n", data)[0] == {"train": ["1"] * 3}
    assert labels.tolist() == [0, 1, 0, 1]


def test_new_labels_and_classes_reach_images_that_have_none(apply, tmp_path):
    for shade, name in enumerate(["cat/1", "cat/2", "dog/3", "unsorted/4", "unsorted/5", "6", "7"]):
        (path := tmp_path / "data" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(path)
    text = HEADER + "unsorted/4.png,relabel,fox,\n6.png,relabel,cat,\ndog/3.png,relabel,Fox,dog\n"
    labels, record = apply(text, tmp_path / "data")
    assert labels == {"train": ["cat", "cat", "fox", "fox", "cat"]}
    assert (record["labelled"], record["new_classes"]) == (2, ["fox"])
    fixed, _ = apply_fixes(open_data(tmp_path / "data"), tmp_path / "fixes.csv")
    assert fixed.label_space.names == ["cat", "fox"] and not fixed.problems
    assert len(fixed.unlabelled["train"]) == 2
    ignored = apply(
        HEADER + "cat/1.png,relabel,a,\n6.png,relabel,b;a,\n", tmp_path / "data", label="none"
    )
    assert sorted(ignored[0]["train"]) == [["a"], ["a", "b"]]
