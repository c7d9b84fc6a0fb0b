import heapq
import itertools

from depthbatch.bench.scenario import Stream
from depthbatch.bench.targets import TargetSpec
from depthbatch.bench.traffic import Traffic


def requests_of(salt=0, seed=0, **settings):
    return list(Traffic(Stream(**settings), seed).requests(salt, {}))


class Simulated:
    """A target on a simulated clock: `slots` requests at a time, each at a fixed pace."""

    def __init__(self, name="simulated", ttft=0.1, gap=0.01, slots=1000, log=None, cache_key=None):
        self.spec = TargetSpec(name, "engine", name, {}, {})
        self.cache_key = cache_key or name
        self.ttft, self.gap, self.slots = ttft, gap, slots
        self.log = [] if log is None else log
        self.prompts = []

    def open(self):
        return False

    def prepare(self, request):
        return request

    def run(self, schedule, tick):
        self.log.append(self.spec.name)
        free, ends, order, now = [0.0] * self.slots, [], itertools.count(), 0.0
        while not schedule.done:
            if ends and ends[0][0] <= schedule.next_due:
                now, _, record = heapq.heappop(ends)
                schedule.finish(record, now, "ok")
                continue
            now = schedule.next_due
            for record, request in schedule.take_due(now):
                self.prompts.append(bytes(request.prompt))
                first = max(now, heapq.heappop(free)) + self.ttft
                record.arrivals.extend(first + n * self.gap for n in range(request.output_tokens))
                record.output_tokens = request.output_tokens
                heapq.heappush(free, record.arrivals[-1])
                heapq.heappush(ends, (record.arrivals[-1], next(order), record))
        schedule.cancel_open(now)
        return {}
