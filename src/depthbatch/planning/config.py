"""A simulated server's settings, as a file for `serve --config`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from depthbatch.core.config import Settings
from depthbatch.core.options import EngineOptions
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE, Workload
from depthbatch.planning.machine import Machine

_HEADING = "# From a simulation by depthbatch plan"


def config_lines(machine: Machine, tuned: list[str], start: Settings | None = None) -> list[str]:
    """What differs from the defaults, and what the plan chose even if it does not.

    With `start`, also all else that it holds. That includes secrets, so don't show those lines.
    """
    options = machine.options
    flags = {**start.file.flags, **start.given} if start else {}
    flags |= {"policy": options.policy} | _changed(options, EngineOptions())
    if "max_num_batched_tokens" in flags:
        flags["max_num_batched_tokens"] = options.max_num_batched_tokens
    if machine.info.default_workload != INTERACTIVE:
        flags["default_workload"] = machine.info.default_workload
    workloads = {}
    for name, workload in machine.info.workloads.items():
        table = _changed(workload, BUILT_IN.get(name, Workload()))
        if name in tuned and options.policy == "static":
            table["static_wait_ms"] = workload.static_wait_ms
        if name in tuned or "window_ms" in table:  # in a file, a window is fixed unless it says so
            table |= {"window_ms": workload.window_ms, "adaptive_window": workload.adaptive_window}
        if table or name not in BUILT_IN:
            workloads[name] = table
    keys = {name: _portable(key.table) for name, key in start.file.keys.items()} if start else {}
    sections = {name: each for name, each in (("workloads", workloads), ("keys", keys)) if each}
    return [_HEADING, *tomlkit.dumps(_portable(flags) | sections).rstrip().split("\n")]


def _changed(settings: Any, defaults: Any) -> dict[str, Any]:
    usual = dataclasses.asdict(defaults)
    return {k: value for k, value in dataclasses.asdict(settings).items() if value != usual[k]}


def _portable(table: Mapping[str, Any]) -> dict[str, Any]:
    """Paths become absolute, since the new file may be in another folder than the old."""
    return {k: str(v.absolute()) if isinstance(v, Path) else v for k, v in table.items()}
