"""Host work for a step of 256 decoding rows, with stages that compute nothing.

The scheduler's part is what every device needs from the host. The runner's part is the row
bookkeeping that the CPU path does in NumPy.
"""

import time

import numpy as np

from depthbatch.engine.engine import Engine
from depthbatch.kernels.sampling import Samples, SamplingTable
from depthbatch.options import EngineOptions
from depthbatch.protocol import ExitRule, Request
from depthbatch.runner.runner import HostRunner
from depthbatch.scheduler.scheduler import Scheduler
from depthbatch.steps import Layout

ROWS, STEPS, LENGTH = 256, 2000, 4096


class EmptyStages:
    def __init__(self, layout, exits):
        self.table = np.zeros(layout.table_shape, np.int32)
        self.sampling = SamplingTable(layout.seats, layout.max_length)
        depths = np.random.default_rng(0).integers(1, 5, (ROWS, LENGTH), np.int8)
        self._depths = depths if exits else np.full_like(depths, layout.loops)
        self._samples = [Samples.zeros(count) for count in range(ROWS + 1)]

    def seat(self, seat, request):
        pass

    def prelude(self, rows):
        pass

    def core(self, rows):
        return rows.loops + 1 >= self._depths[rows.seats, rows.positions]

    def sample(self, rows):
        return self._samples[len(rows)]


class TimedRunner:
    def __init__(self, runner):
        self._runner, self.seconds = runner, 0.0

    def run(self, plan):
        began = time.perf_counter()
        report = self._runner.run(plan)
        self.seconds = time.perf_counter() - began
        report.core_seconds, report.outer_seconds = 0.00144, 0.0001  # about Ouro-1.4B's on an H100
        return report


def measure(name, loops, exits):
    layout = Layout(ROWS, ROWS, LENGTH, loops, 0, ROWS * LENGTH * loops)
    runner = TimedRunner(HostRunner(layout, EmptyStages(layout, exits), time.monotonic))
    engine = Engine(Scheduler(layout, EngineOptions(), time.monotonic), runner)
    rule = ExitRule("gate-cdf", 0.5, 1) if exits else None
    for index in range(ROWS):
        engine.submit(Request(index, np.array([index]), LENGTH - 1, loops, 0, (2,), rule))
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.step()
        times.append((time.perf_counter() - began - runner.seconds, runner.seconds))
    scheduler, bookkeeping = np.mean(times[100:], axis=0) * 1e6
    print(f"{name:24} scheduler {scheduler:5.0f} µs   runner {bookkeeping:5.0f} µs")


if __name__ == "__main__":
    measure("one loop", 1, exits=False)
    measure("4 loops, full depth", 4, exits=False)
    measure("4 loops, depths 1 to 4", 4, exits=True)
