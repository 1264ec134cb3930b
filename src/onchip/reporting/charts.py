"""Charts as inline SVG. Matplotlib would take longer to import than these take to draw."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup


@dataclasses.dataclass(frozen=True)
class Bar:
    label: str
    value: float | None
    """None draws no bar."""
    text: str
    """The value as people read it."""
    spread: tuple[float, float] | None = None
    marked: bool = False
    """Drawn in the strong colour."""


def bars(rows: Sequence[Bar]) -> Markup:
    """Horizontal bars from zero. Labels are HTML, so the browser wraps them in any script."""
    longest = max((max((row.value or 0, *(row.spread or ()))) for row in rows), default=0) or 1
    drawn = Markup().join(_bar(row, 100 / longest) for row in rows)
    return Markup('<div class="bars">{}</div>').format(drawn)


def _bar(row: Bar, scale: float) -> Markup:
    shapes = Markup('<rect class="{}" width="{:.2f}%" height="16" rx="2"/>').format(
        "marked" if row.marked else "plain", (row.value or 0) * scale
    )
    if row.spread:
        low, high = (max(0, end) * scale for end in row.spread)
        shapes += Markup('<line x1="{:.2f}%" x2="{:.2f}%" y1="8" y2="8"/>').format(low, high)
    return Markup('<bdi>{}</bdi><svg aria-hidden="true">{}</svg><span>{}</span>').format(
        row.label, shapes, row.text
    )


WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 500, 220, 52, 22, 10, 24
MAX_POINTS, MAX_DOTS = 250, 30
LOG_FROM_RATIO = 50
_GRID_LINE = Markup(
    '<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>'
    '<text x="{0}" dx="-6" y="{2:.1f}" dy="4" text-anchor="end">{3}</text>'
)


@dataclasses.dataclass(frozen=True)
class Line:
    name: str
    steps: Sequence[float]
    values: Sequence[float]


def chart(
    title: str,
    lines: Sequence[Line],
    label: Callable[[float], str] = "{:,g}".format,
    *,
    may_log: bool = False,
    from_zero: bool = False,
    step_unit: str = "",
) -> Markup:
    """Lines over steps. With `may_log`, values that span decades get a logarithmic axis."""
    drawn = [(i, line.name, *_thinned(line)) for i, line in enumerate(lines) if len(line.steps)]
    if not drawn:
        return Markup()
    values = np.concatenate([line[3] for line in drawn])
    low, high = 0.0 if from_zero else float(values.min()), float(values.max())
    log = may_log and low > 0 and high > LOG_FROM_RATIO * low
    marks = _decades(low, high) if log else ticks(low, high)
    last = max(1, *(line[2][-1] for line in drawn))
    warp: Callable = np.log10 if log else np.asarray

    def x(step: Any) -> Any:
        return np.interp(step, (0, last), (LEFT, WIDTH - RIGHT))

    def y(value: Any) -> Any:
        return np.interp(warp(value), warp([marks[0], marks[-1]]), (HEIGHT - BOTTOM, TOP))

    step_mark = Markup('<text x="{:.1f}" y="{}" text-anchor="middle">{:,.0f}{}</text>')
    shapes = [_GRID_LINE.format(LEFT, WIDTH - RIGHT, y(mark), label(mark)) for mark in marks]
    steps = (step for step in ticks(0, last) if step <= last and step == int(step))
    shapes += [step_mark.format(x(step), HEIGHT - 6, step, step_unit) for step in steps]
    shapes += [_line(index, x(steps), y(values)) for index, _, steps, values in drawn]
    keys = (Markup('<span class="key s{}">{}</span>').format(*line[:2]) for line in drawn)
    return Markup(
        '<figure class="curve"><figcaption><h3>{0}</h3>{1}</figcaption>'
        '<svg viewBox="0 0 {2} {3}" role="img" aria-label="{0}">{4}</svg></figure>'
    ).format(
        title + " (log scale)" * log, Markup().join(keys), WIDTH, HEIGHT, Markup().join(shapes)
    )


def scatter(points: Sequence[Sequence[float]], x_name: str, y_name: str) -> Markup:
    """Points (x, y) on two axes of the same scale, with the diagonal on which x equals y."""
    values, bottom = np.array(points, float), WIDTH - 2 * BOTTOM - 24
    marks = ticks(float(values.min()), float(values.max()), resolution=1e-13)
    ends, labels = (marks[0], marks[-1]), [f"{mark:,.14g}" for mark in marks]
    longest = max(map(len, labels))
    left = max(LEFT + 24, 24 + 7 * longest)
    xs = np.interp([*values[:, 0], *marks], ends, (left, WIDTH - RIGHT))
    ys = np.interp([*values[:, 1], *marks], ends, (bottom, TOP))
    text = Markup('<text x="{:.1f}" y="{}" text-anchor="middle"{}>{}</text>')
    shapes = []
    for index, label in enumerate(labels):
        shapes += [_GRID_LINE.format(left, WIDTH - RIGHT, ys[len(values) + index], label)]
        if longest < 8 or (index % 2 == 0 and label != labels[-1]):  # Long ones need more room.
            shapes += [text.format(xs[len(values) + index], bottom + 18, "", label)]
    shapes += [text.format((left + WIDTH - RIGHT) / 2, bottom + 40, "", x_name)]
    shapes += [text.format(-bottom / 2, 12, Markup(' transform="rotate(-90)"'), y_name)]
    diagonal = Markup('<polyline class="s1" points="{},{} {},{}"/>')
    shapes += [diagonal.format(left, bottom, WIDTH - RIGHT, TOP)]
    dot = Markup('<circle class="s0" cx="{:.1f}" cy="{:.1f}" r="3" opacity="0.6"/>')
    shapes += [dot.format(x, y) for x, y in zip(xs[: len(values)], ys, strict=False)]
    return Markup(
        '<figure class="curve" style="max-width:{0}px"><svg viewBox="0 0 {0} {1}" role="img" '
        'aria-label="{2} against {3}">{4}</svg></figure>'
    ).format(WIDTH, bottom + 48, y_name, x_name, Markup().join(shapes))


def ticks(low: float, high: float, resolution: float = 1e-4) -> list[float]:
    """Two to seven round numbers, from at most `low` to at least `high`.

    Ends that differ by under `resolution` times their size count as equal.
    """
    if high - low <= resolution * abs(high) + 1e-30:
        low, high = min(0, low), max(0, high) if abs(high) > 1e-30 else 1
    decade = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(decade * m for m in (1, 2, 5, 10, 20) if (high - low) / (decade * m) <= 5 + 1e-6)
    # Rates are float32, so 0.001 arrives as a little more.
    first, last = math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6)
    return [number * gap for number in range(first, last + 1)]


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    gap = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + gap, gap)]


def _thinned(line: Line) -> tuple[np.ndarray, np.ndarray]:
    """Means of neighbouring points, so that a long run makes no large page."""
    steps, values = np.asarray(line.steps, float), np.asarray(line.values, float)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MAX_POINTS))
    sizes = np.diff(starts, append=len(steps))
    return steps[starts + sizes - 1], np.add.reduceat(values, starts) / sizes


def _line(index: int, xs: np.ndarray, ys: np.ndarray) -> Markup:
    points = list(zip(xs, ys, strict=True))
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dot = Markup('<circle cx="{:.1f}" cy="{:.1f}" r="2.5"/>')
    dots = Markup().join(dot.format(*point) for point in points if len(points) <= MAX_DOTS)
    return Markup('<g class="s{}"><polyline points="{}"/>{}</g>').format(index, path, dots)
