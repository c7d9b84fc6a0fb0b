"""With this folder on PYTHONPATH, each step of an engine sleeps until it has taken STEP_MS.

It stands for a device of the replica's own, so that two cores can run several replicas.
"""

import os
import sys
import time

if "depthbatch.engine.worker" in sys.orig_argv:
    from depthbatch.engine.runner.host import HostRunner

    run, step_seconds = HostRunner.run, float(os.environ["STEP_MS"]) / 1000

    def run_and_sleep(self, plan):
        began = time.monotonic()
        report = run(self, plan)
        if report:
            time.sleep(max(0, began + step_seconds - time.monotonic()))
        return report

    HostRunner.run = run_and_sleep
