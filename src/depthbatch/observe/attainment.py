"""Whether requests met their workload's latency targets, and why not."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from depthbatch.core.protocol import Gaps
from depthbatch.observe.causes import cause, counted, duration, main_cause
from depthbatch.observe.record import Attainment, Record

TARGETS = {"ttft": "first token", "gap": "gap"}  # as in target_ttft_ms and target_gap_ms
_LATE_PERCENT = 1  # of a request's gaps, those that may be late


def judge_first_token(
    target_ms: float, waited_ms: float, came: bool, causes: Mapping[str, float]
) -> Attainment:
    return _attainment(target_ms, waited_ms, came and waited_ms <= target_ms, causes)


def judge_gaps(target_ms: float, gaps: Gaps, count: int, causes: Mapping[str, float]) -> Attainment:
    """`causes` are those of the late gaps."""
    is_met = 100 * gaps.late <= _LATE_PERCENT * count
    return _attainment(target_ms, gaps.longest_ms, is_met, causes, gaps.late)


def _attainment(
    target_ms: float, ms: float, is_met: bool, causes: Mapping[str, float], late_gaps: int = 0
) -> Attainment:
    name = None if is_met or not causes else main_cause(causes)
    return Attainment(target_ms, ms, is_met, late_gaps, name)


def describe_targets(record: Record) -> list[dict[str, Any]]:
    described = []
    for name, each in record.targets.items():
        target = f"the {TARGETS.get(name, name)} target of {duration(each.target_ms)}"
        figure = f"it waited {duration(each.ms)}"
        if name == "gap":
            figure = f"{counted(each.late_gaps, 'late gap')}, and the longest {duration(each.ms)}"
        sentence, setting = f"It {'met' if each.met else 'missed'} {target}: {figure}.", ""
        if each.cause:
            sentence += f" The main cause was {cause(each.cause).phrase}."
            setting = cause(each.cause).setting.format(workload=record.workload)
        described.append({"target": name, "sentence": sentence, "setting": setting})
    return described


class Tally:
    """One workload's outcomes, by target."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.met = Counter[str]()
        self.missed = Counter[tuple[str, str]]()  # and by cause
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        for name, each in record.targets.items():
            if each.met:
                self.met[name] += 1
            else:
                self.missed[name, each.cause or ""] += 1

    def summary(self) -> list[dict[str, Any]]:
        found = []
        for name, title in TARGETS.items():
            misses = {why: n for (target, why), n in self.missed.most_common() if target == name}
            if count := self.met[name] + sum(misses.values()):
                # Rounded down, so that 100% means all.
                percent = 1000 * self.met[name] // count / 10
                sentence = f"The {title} target was met by {percent:g}% of {count:,}."
                if why := ", ".join(f"{cause(each).label} ({n:,})" for each, n in misses.items()):
                    sentence += f" Missed for: {why}."
                figures = {"requests": count, "met": self.met[name], "missed": misses}
                found.append({"target": name, **figures, "sentence": sentence})
        return found
