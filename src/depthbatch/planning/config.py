"""A simulated server's settings, as a file for `serve --config`."""

import dataclasses
import json
from typing import Any

from depthbatch.options import EngineOptions
from depthbatch.planning.machine import Machine
from depthbatch.workloads import BUILT_IN, INTERACTIVE, Workload


def config_lines(machine: Machine, tuned: list[str]) -> list[str]:
    """What differs from the defaults, and what the plan chose even if it does not."""
    flags = {"policy": machine.options.policy} | _changed(machine.options, EngineOptions())
    if machine.info.default_workload != INTERACTIVE:
        flags["default_workload"] = machine.info.default_workload
    lines = ["# From a simulation by depthbatch plan", *_assignments(flags)]
    for name, workload in machine.info.workloads.items():
        keys = _changed(workload, BUILT_IN.get(name, Workload()))
        if name in tuned and machine.options.policy == "static":
            keys["static_wait_ms"] = workload.static_wait_ms
        if name in tuned or "window_ms" in keys:  # in a file, a window is fixed unless it says so
            keys |= {"window_ms": workload.window_ms, "adaptive_window": workload.adaptive_window}
        if keys or name not in BUILT_IN:
            table = json.dumps(name) if "." in name else name
            lines += ["", f"[workloads.{table}]", *_assignments(keys)]
    return lines


def _changed(settings: Any, defaults: Any) -> dict[str, Any]:
    usual = dataclasses.asdict(defaults)
    return {k: value for k, value in dataclasses.asdict(settings).items() if value != usual[k]}


def _assignments(settings: dict[str, Any]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
