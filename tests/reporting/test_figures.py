import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onchip.reporting import charts, pictures
from onchip.reporting.confusion import Confusion
from onchip.tasks.base import class_scores

FIGURES = st.floats(0, 2.0**100, width=32)


@given(FIGURES, FIGURES)
def test_ticks_are_few_and_span_the_values(a, b):
    low, high = sorted((a, b))
    marks = charts.ticks(low, high)
    slack = 1e-5 * (marks[1] - marks[0])
    assert 2 <= len(marks) <= 7
    assert marks[0] - slack <= low <= high <= marks[-1] + slack


@given(st.lists(FIGURES, min_size=1, max_size=8), st.sampled_from([1, 500]))
def test_any_curve_is_drawn_small_and_finite(values, repeats):
    values = values * repeats
    drawn = charts.chart("Loss", [charts.Line("a", range(len(values)), values)], may_log=True)
    assert "nan" not in drawn
    assert len(drawn) < 8000


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_class_figures_agree_with_eval(pairs):
    dense = np.zeros((5, 5), int)
    np.add.at(dense, tuple(np.transpose(pairs)), 1)
    sparse = Confusion([(*cell, dense[tuple(cell)]) for cell in np.argwhere(dense)], "abcde")
    assert [[cell["count"] for cell in row["cells"]] for row in sparse.table()] == dense.tolist()
    expected = map(class_scores, np.diag(dense), dense.sum(1), dense.sum(0))
    for ours, theirs in zip(sparse.per_class([0] * 5), expected, strict=True):
        assert all(ours[key] == theirs[key] for key in ("count", "precision", "recall", "f1"))


def test_classes_of_one_name_are_told_apart():
    confusion = Confusion([(0, 2, 1)], ["crane", "dog", "crane"])
    assert confusion.pairs() == [
        {"label": "crane (#0)", "predicted": "crane (#2)", "count": 1, "share": 1}
    ]


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_heat_without_a_peak_is_drawn_cold(value):
    drawn = pictures.with_heat(np.zeros((3, 900, 3), np.uint8), np.full((2, 2), value))
    assert drawn.size == (pictures.SIDE, 1)
    assert np.asarray(drawn).max() < 50
