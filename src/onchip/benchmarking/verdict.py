"""Which of several entries is the fastest and the cheapest, if the figures can tell."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from onchip.benchmarking import results
from onchip.benchmarking.entries import Entry, Source
from onchip.core.text import duration
from onchip.reporting.summary import dollars

LEAST_SPREAD = 0.025
"""To each side. Two runs on one machine differ by this much, however steady each one is."""

Group = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Score:
    """Seconds or dollars for the same work, so less is better."""

    row: int
    median: float
    low: float
    high: float

    def overlaps(self, better: "Score") -> bool:
        low = min(self.low, self.median * (1 - LEAST_SPREAD))
        return low <= max(better.high, better.median * (1 + LEAST_SPREAD))


def comparison(sources: Sequence[Source]) -> dict[str, Any]:
    """One group, unless some source has several recipes: then one for each recipe."""
    apart = any(len({entry.recipe for entry in source.entries}) > 1 for source in sources)
    grouped = defaultdict(list)
    for entry in (entry for source in sources for entry in source.entries):
        grouped[entry.recipe if apart else ""].append(entry)
    groups = [_group(part) for entries in grouped.values() for part in _by_target(entries)]
    notes = [note for source in sources for note in source.notes]
    return {"verdict": _overall(groups), "groups": groups, "notes": notes}


def _by_target(entries: list[Entry]) -> list[list[Entry]]:
    """Those that ran to the same accuracy are ranked by that, apart from the rest."""
    parts = defaultdict(list)
    for entry in entries:
        parts[entry.target_accuracy].append(entry)
    raced = any(target and len(part) > 1 for target, part in parts.items())
    return list(parts.values()) if raced else [entries]


def _group(entries: list[Entry]) -> Group:
    targets = {entry.target_accuracy for entry in entries}
    target = next(iter(targets)) if len(targets) == 1 else None
    labels = _labels(entries)
    times, costs = _scores(entries, target)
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
    speed_ups = {score.row: times[-1].median / score.median for score in times}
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
    fields = {key: value for key, value in dataclasses.asdict(entry).items() if key != "work"}
    per_million = results.usd_per_million(speed or None, entry.usd_per_hour)
    return {"label": label, **fields, "speed_up": speed_up, "usd_per_million_images": per_million}


def _labels(entries: list[Entry]) -> list[str]:
    """The name and the real device, and the batch size where that alone tells rows apart."""

    def place(entry: Entry) -> str:
        device = "CPU" if entry.platform == "cpu" else entry.device
        return f"{entry.device_count} x {device}" if entry.device_count > 1 else device

    seen = Counter((entry.name, place(entry)) for entry in entries)
    return [
        f"{e.name} ({place(e)}{f', batch {e.batch_size:,}' * (seen[e.name, place(e)] > 1)})"
        for e in entries
    ]


def _unranked(entry: Entry, target: float | None) -> str:
    if entry.receipt == "contradicted":
        return "its receipt is contradicted"
    if target is None:
        return "" if entry.images_per_s else "it has no steady speed"
    return "" if entry.to_target and entry.to_target.cold_s else f"it missed {target:.2%}"


def _scores(entries: list[Entry], target: float | None) -> tuple[list[Score], list[Score]]:
    """Times and costs, the best first: to the target, or else for a million images."""
    times, costs = [], []
    for row, entry in enumerate(entries):
        if _unranked(entry, target):
            continue
        if target and entry.to_target and (cold := entry.to_target.cold_s):
            time = Score(row, cold["median"], cold["low"], cold["high"] or math.inf)
            usd = entry.to_target.usd
        elif speed := entry.images_per_s:
            time = Score(row, *(1e6 / speed[end] for end in ("median", "high", "low")))
            usd = results.usd(time.median, entry.usd_per_hour)
        times.append(time)
        if usd is not None:
            ends = (usd and usd * end / time.median for end in (time.low, time.high))
            costs.append(Score(row, usd, *ends))
    return sorted(times, key=lambda s: s.median), sorted(costs, key=lambda s: s.median)


def _level(scores: list[Score]) -> list[Score]:
    """The best, and those whose spread reaches its spread."""
    return [scores[0], *(score for score in scores[1:] if score.overlaps(scores[0]))]


def _has_winner(scores: list[Score]) -> bool:
    return len(scores) > 1 and len(_level(scores)) == 1


def _sentence(
    entries: list[Entry],
    labels: list[str],
    times: list[Score],
    costs: list[Score],
    target: float | None,
) -> str:
    def named(scores: list[Score]) -> str:
        return " and ".join(labels[score.row] for score in scores)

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
        speed = f"Speed{goal} is too close to call between {named(_level(times))}"
    if len(costs) < 2:
        unpriced = [time for time in times if time.row not in {cost.row for cost in costs}]
        return f"{speed}; cost is unknown" + (f" for {named(unpriced)}" if costs else "")
    among = " of those with a price" * (len(costs) < len(times))
    if not _has_winner(costs):
        if [score.row for score in _level(costs)] == [score.row for score in _level(times)]:
            return f"{speed}, and so is cost{among}"
        return f"{speed}; cost{among} is too close to call between {named(_level(costs))}"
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
        holders = defaultdict(list)
        for work, label in zip(works, labels, strict=True):
            holders[work[what][0]].append((work[what][1], label))
        parts = [
            f"{alike[0][0]} in {' and '.join(label for _, label in alike)}"
            for alike in holders.values()
        ]
        if len(parts) > 1:
            found[what] = f": {'; '.join(parts)}" if works[0][what][1] else ""
    return found


def _overall(groups: list[Group]) -> str:
    if len(groups) == 1:
        return groups[0]["verdict"]
    contested = [g for g in groups if len(g["rows"]) > 1]
    if not contested:
        return "No recipe was measured twice, so there is nothing to compare."
    if len(contested) == 1:
        return f"On {contested[0]['title']}: {contested[0]['verdict']}"
    clauses = []
    for prize in ("fastest", "cheapest"):
        wins = Counter(group[prize] for group in contested if group[prize])
        if wins:
            counts = (f"{label} in {count}" for label, count in wins.most_common())
            clauses.append(f"the {prize} is {', '.join(counts)}")
    if close := sum(group["fastest"] is None for group in contested):
        clauses.append(f"none is clearly the fastest in {close}")
    if unlike := dict.fromkeys(what for group in contested for what in group["differences"]):
        clauses.append(f"but the work was not the same ({', '.join(unlike)})")
    return f"Of {len(contested)} comparisons, {'; '.join(clauses)}."
