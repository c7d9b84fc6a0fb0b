"""lm-evaluation-harness scores the tasks in tasks/ through a server and with its own back end.

python with_harness.py URL, where the server runs with --dtype float32
"""

import os
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHOOSE, ROLL, WRITE = TASKS = ["choose", "roll", "write"]


def answers(back_end, **arguments):
    manager = TaskManager(include_path=".", include_defaults=False)
    run = lm_eval.simple_evaluate(
        back_end, arguments, TASKS, task_manager=manager, bootstrap_iters=0
    )
    return {
        task: [answer for sample in samples for answer in sample["filtered_resps"]]
        for task, samples in run["samples"].items()
    }


os.chdir(Path(__file__).parent / "tasks")
ours = answers(
    "local-completions", model=MODEL, base_url=f"{sys.argv[1]}/v1/completions", batch_size=4
)
theirs = answers("hf", pretrained=MODEL, dtype="float32", device="cpu")

pairs = list(zip(ours[CHOOSE], theirs[CHOOSE], strict=True))
gaps = [abs(mine - other) for (mine, _), (other, _) in pairs]
gaps += [abs(mine - other) for mine, other in zip(ours[ROLL], theirs[ROLL], strict=True)]
print(f"{len(gaps)} log-likelihoods differ by {max(gaps):.1e} at most")
print(f"{sum(greedy for (_, greedy), _ in pairs)} of {len(pairs)} continuations are greedy")
assert max(gaps) < 1e-3
assert all(mine == other for (_, mine), (_, other) in pairs)
assert ours[WRITE] == theirs[WRITE], (ours[WRITE], theirs[WRITE])
print(f"{len(ours[WRITE])} generations are the same")
