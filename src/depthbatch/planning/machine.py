"""All that a simulation knows of one server."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from depthbatch.core.arrays import Ints
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.options import EngineOptions, Policy
from depthbatch.core.protocol import ExitRule, ModelInfo
from depthbatch.engine.steps import Layout
from depthbatch.planning.costs import Costs


class Target(NamedTuple):
    workload: str
    ttft_ms: float | None
    gap_ms: float | None


class Candidate(NamedTuple):
    """A configuration to try. What is None stays as configured."""

    policy: Policy
    window_ms: float | None = None
    rows: int | None = None
    targets: tuple[Target, ...] = ()


@dataclass(frozen=True)
class Machine:
    checkpoint: Checkpoint
    options: EngineOptions
    info: ModelInfo
    layout: Layout
    costs: Costs
    exits: dict[tuple[int, ExitRule], Ints] = field(default_factory=dict)  # depths that were seen
    summary: str = ""

    @property
    def served_layout(self) -> Layout:
        """Only the depth policy parks rows between sublayers."""
        if self.options.policy == "depth":
            return self.layout
        return replace(self.layout, sublayer_bounds=(0.0, 1.0))

    def configured(self, candidate: Candidate, tuned: list[str]) -> "Machine":
        """The window is that of the `tuned` workloads."""
        policy, window, rows, targets = candidate
        rows = rows or self.layout.rows
        workloads = dict(self.info.workloads)
        for name in tuned if window is not None else ():
            if policy == "static":
                workloads[name] = replace(workloads[name], static_wait_ms=window or 0)
            else:
                fixed = replace(workloads[name], adaptive_window=False)
                workloads[name] = replace(fixed, window_ms=window or 0)
        for name, ttft, gap in targets:
            own = workloads[name]
            workloads[name] = replace(
                own,
                target_ttft_ms=ttft or own.target_ttft_ms,
                target_gap_ms=gap or own.target_gap_ms,
                max_step_ms=None if gap else own.max_step_ms,
            )
        return replace(
            self,
            options=replace(self.options, policy=policy, max_num_batched_tokens=rows),
            info=replace(self.info, workloads=workloads),
            layout=replace(self.layout, rows=rows),
        )

    def without_queue_limits(self) -> "Machine":
        workloads = {
            name: replace(workload, max_queue=1 << 30, queue_timeout_ms=None)
            for name, workload in self.info.workloads.items()
        }
        return replace(self, info=replace(self.info, workloads=workloads))
