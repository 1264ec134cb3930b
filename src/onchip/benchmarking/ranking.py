"""Ranks entries by speed and by cost, and names a winner only if the spreads do not overlap."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from onchip.benchmarking import results
from onchip.benchmarking.entries import Entry, Measurements
from onchip.benchmarking.significance import compare_scores
from onchip.core.text import duration
from onchip.reporting.summary import dollars

MIN_SPREAD = 0.025
"""To each side. Two runs on one machine differ by this much, however steady each one is."""

Group = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Seconds or dollars for the same work, so less is better."""

    row: int
    median: float
    low: float
    high: float

    def overlaps(self, better: "Estimate") -> bool:
        low = min(self.low, self.median * (1 - MIN_SPREAD))
        return low <= max(better.high, better.median * (1 + MIN_SPREAD))


def comparison(sources: Sequence[Measurements]) -> dict[str, Any]:
    """Compare the speed, cost and scores of all entries.

    Args:
        sources: What each argument of `compare` holds.

    Returns:
        `groups` ranked by speed and cost, their `verdict`, the tests of `scores`, and `notes`.
        There is one group, or one for each recipe if some source has several recipes.
    """
    by_recipe = any(len({entry.recipe for entry in source.entries}) > 1 for source in sources)
    grouped = defaultdict(list)
    for entry in (entry for source in sources for entry in source.entries):
        grouped[entry.recipe if by_recipe else ""].append(entry)
    groups = [_group(part) for entries in grouped.values() for part in _by_target(entries)]
    notes = [note for source in sources for note in source.notes]
    scored = [entry.score for source in sources for entry in source.entries if entry.score]
    tests, remarks = compare_scores(scored)
    return {
        "verdict": _overall(groups),
        "groups": groups,
        "scores": tests,
        "notes": notes + remarks,
    }


def _by_target(entries: list[Entry]) -> list[list[Entry]]:
    """Those that ran to the same accuracy are ranked by that, apart from the rest."""
    parts = defaultdict(list)
    for entry in entries:
        parts[entry.target_accuracy].append(entry)
    shared = any(target and len(part) > 1 for target, part in parts.items())
    return list(parts.values()) if shared else [entries]


def _group(entries: list[Entry]) -> Group:
    targets = {entry.target_accuracy for entry in entries}
    target = next(iter(targets)) if len(targets) == 1 else None
    labels = _labels(entries)
    times, costs = _estimates(entries, target)
    differences = _differences(entries, labels, target)
    warnings = [f"Not the same {what}{detail}." for what, detail in differences.items()]
    if len(targets) > 1:
        warnings.append("Ranked by images/s, because they do not all have the same target.")
    warnings += [
        f"{label} is not ranked, because {why}."
        for entry, label in zip(entries, labels, strict=True)
        if (why := _unranked(entry, target))
    ]
    sentence = _sentence(entries, labels, times, costs, target)
    if differences and len(times) > 1:
        sentence += f"; but the work was not the same ({', '.join(differences)})"
    recipes = " and ".join(dict.fromkeys(entry.recipe for entry in entries))
    speed_ups = {one.row: times[-1].median / one.median for one in times}
    return {
        "title": f"{recipes}, to {target:.2%}" if target else recipes,
        "target_accuracy": target,
        "verdict": f"{sentence}.",
        "fastest": labels[times[0].row] if _has_winner(times) else None,
        "cheapest": labels[costs[0].row] if _has_winner(costs) else None,
        "same_work": not differences,
        "differences": list(differences),
        "warnings": warnings,
        "rows": [_row(entry, labels[i], speed_ups.get(i)) for i, entry in enumerate(entries)],
    }


def _row(entry: Entry, label: str, speed_up: float | None) -> dict[str, Any]:
    speed = entry.images_per_s and entry.images_per_s["median"]
    fields = dataclasses.asdict(dataclasses.replace(entry, score=None))
    del fields["work"]
    if score := entry.score:
        shown = ("metric", "value", "interval", "split", "count")
        fields["score"] = {key: getattr(score, key) for key in shown}
    fields["accuracy"] = score.value if score and score.metric == "accuracy" else None
    per_million = results.usd_per_million(speed or None, entry.usd_per_hour)
    return {"label": label, **fields, "speed_up": speed_up, "usd_per_million_images": per_million}


def _labels(entries: list[Entry]) -> list[str]:
    """The name and the real device, and the batch size where that alone tells rows apart."""

    def hardware(entry: Entry) -> str:
        device = "CPU" if entry.platform == "cpu" else entry.device
        return f"{entry.device_count} x {device}" if entry.device_count > 1 else device

    seen = Counter((entry.name, hardware(entry)) for entry in entries)
    return [
        f"{e.name} ({hardware(e)}{f', batch {e.batch_size:,}' * (seen[e.name, hardware(e)] > 1)})"
        for e in entries
    ]


def _unranked(entry: Entry, target: float | None) -> str:
    if entry.receipt == "contradicted":
        return "its receipt is contradicted"
    if target is None:
        return "" if entry.images_per_s else "it has no steady speed"
    return "" if entry.to_target and entry.to_target.cold_s else f"it missed {target:.2%}"


def _estimates(entries: list[Entry], target: float | None) -> tuple[list[Estimate], list[Estimate]]:
    """Times and costs, the best first: to the target, or else for a million images."""
    times, costs = [], []
    for row, entry in enumerate(entries):
        if _unranked(entry, target):
            continue
        if target and entry.to_target and (cold := entry.to_target.cold_s):
            time = Estimate(row, cold["median"], cold["low"], cold["high"] or math.inf)
            usd = entry.to_target.usd
        elif speed := entry.images_per_s:
            time = Estimate(row, *(1e6 / speed[end] for end in ("median", "high", "low")))
            usd = results.usd(time.median, entry.usd_per_hour)
        times.append(time)
        if usd is not None:
            ends = (usd and usd * end / time.median for end in (time.low, time.high))
            costs.append(Estimate(row, usd, *ends))
    return sorted(times, key=lambda s: s.median), sorted(costs, key=lambda s: s.median)


def _tied_for_best(estimates: list[Estimate]) -> list[Estimate]:
    """The best, and those whose spreads overlap with its spread."""
    return [estimates[0], *(one for one in estimates[1:] if one.overlaps(estimates[0]))]


def _has_winner(estimates: list[Estimate]) -> bool:
    return len(estimates) > 1 and len(_tied_for_best(estimates)) == 1


def _sentence(
    entries: list[Entry],
    labels: list[str],
    times: list[Estimate],
    costs: list[Estimate],
    target: float | None,
) -> str:
    def named(estimates: list[Estimate]) -> str:
        return " and ".join(labels[one.row] for one in estimates)

    goal = f" to {target:.2%}" if target else ""
    if len(times) < 2:
        if target and len(entries) > 1 and all(e.receipt != "contradicted" for e in entries):
            took = f", in {duration(times[0].median)}" if times else ""
            return f"{'Only ' + named(times) if times else 'None'} reached {target:.2%}{took}"
        return f"Nothing can be compared with {named(times)}" if times else "None can be ranked"
    if _has_winner(times):
        ratio = times[1].median / times[0].median
        pace = f"{ratio:,.{2 if ratio < 10 else 1}f}x as fast as {named(times[1:2])}"
        speed = f"{named(times[:1])} is the fastest{goal}, {pace}"
    else:
        speed = f"Speed{goal} is too close to call between {named(_tied_for_best(times))}"
    if len(costs) < 2:
        unpriced = [time for time in times if time.row not in {cost.row for cost in costs}]
        return f"{speed}; cost is unknown" + (f" for {named(unpriced)}" if costs else "")
    among = " of those with a price" * (len(costs) < len(times))
    if not _has_winner(costs):
        if [one.row for one in _tied_for_best(costs)] == [one.row for one in _tied_for_best(times)]:
            return f"{speed}, and so is cost{among}"
        return f"{speed}; cost{among} is too close to call between {named(_tied_for_best(costs))}"
    same = _has_winner(times) and costs[0].row == times[0].row
    who = "it is also" if same else f"{named(costs[:1])} is"
    amounts = f"{dollars(costs[0].median)} against {dollars(costs[1].median)}"
    return f"{speed}; {who} the cheapest{among}, at {amounts}{goal or ' a million images'}"


def _differences(entries: list[Entry], labels: list[str], target: float | None) -> dict[str, str]:
    """What was not the same, and who had which."""
    works = [dict(entry.work) for entry in entries]
    for work, entry in zip(works, entries, strict=True):
        if target and entry.to_target:
            work["scored split"] = (entry.to_target.split,) * 2
        else:
            del work["optimiser or schedule"]  # It decides accuracy, and hardly speed.
    found = {}
    for what in works[0]:
        by_value = defaultdict(list)
        for work, label in zip(works, labels, strict=True):
            by_value[work[what][0]].append((work[what][1], label))
        parts = [
            f"{alike[0][0]} in {' and '.join(label for _, label in alike)}"
            for alike in by_value.values()
        ]
        if len(parts) > 1:
            found[what] = f": {'; '.join(parts)}" if works[0][what][1] else ""
    return found


def _overall(groups: list[Group]) -> str:
    if len(groups) == 1:
        return groups[0]["verdict"]
    compared = [g for g in groups if len(g["rows"]) > 1]
    if not compared:
        return "No recipe was measured twice, so there is nothing to compare."
    if len(compared) == 1:
        return f"On {compared[0]['title']}: {compared[0]['verdict']}"
    clauses = []
    for rank in ("fastest", "cheapest"):
        wins = Counter(group[rank] for group in compared if group[rank])
        if wins:
            counts = (f"{label} in {count}" for label, count in wins.most_common())
            clauses.append(f"the {rank} is {', '.join(counts)}")
    if close := sum(group["fastest"] is None for group in compared):
        clauses.append(f"none is clearly the fastest in {close}")
    if different := dict.fromkeys(what for group in compared for what in group["differences"]):
        clauses.append(f"but the work was not the same ({', '.join(different)})")
    return f"Of {len(compared)} comparisons, {'; '.join(clauses)}."
