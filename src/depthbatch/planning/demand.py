"""The traffic to plan for: its arrivals at any rate, and the groups that are judged."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from depthbatch.bench.scenario import MAX_REQUESTS
from depthbatch.bench.settings import BenchError
from depthbatch.bench.traffic import Draw, Traffic
from depthbatch.core.protocol import ModelInfo
from depthbatch.planning.machine import Target
from depthbatch.planning.requests import RequestMaker

Arrival = tuple[float, int, Draw]  # its time, and the index of its stream


class Group(NamedTuple):
    """Requests that are judged together."""

    stream: str
    workload: str
    limits_ms: dict[str, float]


class Demand:
    """Streams with a rate are shared among replicas. Each replica gets the whole of any other."""

    def __init__(self, traffic: list[Traffic]) -> None:
        self.traffic = traffic
        self.rate = sum(each.rate or 0 for each in traffic)
        if not any(each.rate and each.count for each in traffic):
            raise BenchError("a plan needs requests that come at a rate: give --rate, or a trace")
        self.groups: list[Group] = []

    def arrivals(self) -> list[Arrival]:
        """Those of the streams with a rate, in order of time."""

        def of(index: int) -> Iterator[Arrival]:
            return ((draw.due or 0, index, draw) for draw in self.traffic[index].draws())

        paced = [(index, each) for index, each in enumerate(self.traffic) if each.rate]
        found = [list(of(index)) for index, each in paced if each.count]
        end = max(own[-1][0] for own in found)
        for index, each in paced:
            if not each.count:
                endless = itertools.takewhile(lambda arrival: arrival[0] <= end, of(index))
                found.append(list(itertools.islice(endless, MAX_REQUESTS)))
        return list(heapq.merge(*found))

    def find_groups(self, maker: RequestMaker, info: ModelInfo) -> None:
        """A log mixes workloads in one stream, and its targets are for the highest priority."""
        for each in self.traffic:
            names = {maker.pattern(body).workload for body in each.bodies({})}
            ranked = sorted((info.workloads[name].priority, name) for name in names)
            for priority, name in ranked:
                limits = each.stream.limits_ms() if priority == ranked[0][0] else {}
                self.groups.append(Group(each.stream.name, name, limits))

    @property
    def judged(self) -> list[int]:
        """The groups whose latency matters: those with targets, or else those with a rate."""
        paced = {each.stream.name for each in self.traffic if each.rate}
        found = [index for index, group in enumerate(self.groups) if group.limits_ms]
        return found or [index for index, group in enumerate(self.groups) if group.stream in paced]

    @property
    def tuned(self) -> list[str]:
        """The workloads whose window is varied."""
        return list(dict.fromkeys(self.groups[index].workload for index in self.judged))

    @property
    def targets(self) -> tuple[Target, ...]:
        """The limits, as a server takes them. Where every gap meets one, so does their mean."""

        def least(workload: str, *figures: str) -> float | None:
            own = [group.limits_ms for group in self.groups if group.workload == workload]
            return min((each[key] for each in own for key in figures if key in each), default=None)

        found = (
            Target(each, least(each, "ttft"), least(each, "gap", "tpot")) for each in self.tuned
        )
        return tuple(target for target in found if target.ttft_ms or target.gap_ms)

    def only(self, arrivals: list[Arrival]) -> list[Traffic]:
        draws: list[list[Draw]] = [[] for _ in self.traffic]
        for _, index, draw in arrivals:
            draws[index].append(draw)
        return [
            each.only(own) if each.rate else each
            for each, own in zip(self.traffic, draws, strict=True)
        ]


def at_rate(sample: list[Arrival], rate: float) -> list[Arrival]:
    seconds = sample[-1][0] - sample[0][0]
    return stretched(sample, (len(sample) - 1) / seconds / rate if seconds else 0)


def stretched(arrivals: list[Arrival], factor: float) -> list[Arrival]:
    """The same requests, `factor` times as far apart."""
    first = arrivals[0][0]
    times = (first + (time - first) * factor for time, _, _ in arrivals)
    return [
        (time, index, draw._replace(due=time))
        for time, (_, index, draw) in zip(times, arrivals, strict=True)
    ]
