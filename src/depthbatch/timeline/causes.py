"""What a request's time can go to, in words, and the setting that would change each."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    label: str
    group: str
    phrase: str  # follows "went to"
    setting: str
    batching: bool = True  # alone on the server, with no window, it would not have happened


# In the order in which a request tends to meet them.
CAUSES = {
    "server": Cause(
        "HTTP and text",
        "outside",
        "work outside the engine: parsing, tokenizing, schemas and writing the reply",
        "Send token ids or ask for fewer logprobs, or leave the HTTP process a core (--threads).",
        batching=False,
    ),
    "window": Cause(
        "Batching window",
        "window",
        "the batching window, which held it for company",
        "Lower window_ms in [workloads.{workload}] (static_wait_ms under --policy static), or set"
        " adaptive_window.",
    ),
    "step": Cause(
        "Step under way",
        "queue",
        "waiting for the step that was under way to end",
        "Lower --max-num-batched-tokens, or max_step_ms in [workloads.{workload}].",
    ),
    "batch": Cause(
        "Earlier batch",
        "queue",
        "waiting for the running batch to end",
        "Use --policy depth, which fills a place as soon as it is free.",
    ),
    "places": Cause(
        "Waiting for a place",
        "queue",
        "waiting for a place in the batch",
        "Raise --max-num-seqs, or max_batch_size in [workloads.{workload}].",
    ),
    "cache": Cause(
        "Waiting for cache",
        "queue",
        "waiting for cache memory",
        "Raise --kv-cache-tokens.",
    ),
    "priority": Cause(
        "Higher priority",
        "queue",
        "making way for a workload of higher priority",
        "Raise min_share in [workloads.{workload}], or give it a lower priority number.",
    ),
    "own_prompt": Cause(
        "Its own prompt",
        "own length",
        "reading its own prompt",
        "Shorten the prompt, or put what stays the same first, for the prefix cache.",
        batching=False,
    ),
    "prefix_cache": Cause(
        "Prefix cache missed",
        "own length",
        "reading more of its prompt, since the prefix cache held less of it",
        "Put what stays the same first in prompts, and raise --kv-cache-tokens to keep more.",
        batching=False,
    ),
    "prompts": Cause(
        "Neighbours' prompts",
        "neighbours' prompts",
        "other requests' prompts, which took its rows or stretched its steps",
        "Lower --max-num-batched-tokens or max_step_ms in [workloads.{workload}], or send long"
        " prompts in a workload of lower priority.",
    ),
    "neighbours": Cause(
        "Neighbours' replies",
        "neighbours' replies",
        "other requests' replies, which stretched its steps",
        "Lower --max-num-seqs, or max_slowdown in [workloads.{workload}] if they are of lower"
        " priority.",
    ),
    "preemption": Cause(
        "Preemption",
        "preemption",
        "being preempted, and computing again what it had lost",
        "Raise --kv-cache-tokens. If a higher priority took its place, raise --max-num-seqs.",
    ),
    "own_reply": Cause(
        "Its own reply",
        "own length",
        "writing its own reply",
        "Lower max_tokens.",
        batching=False,
    ),
    "depth": Cause(
        "Greater depth",
        "depth",
        "running more loops for each token",
        "Lower depth or let tokens exit earlier (exit_threshold). Both change answers.",
        batching=False,
    ),
    "no_drafts": Cause(
        "No rows for drafts",
        "neighbours' replies",
        "speculating less, since a fuller batch left fewer rows for drafts",
        "Lower --max-num-seqs. With --speculation off, both would be as slow.",
    ),
    "wrong_drafts": Cause(
        "Fewer drafts kept",
        "own length",
        "tokens that speculation did not draft, or drafted wrong",
        "With --speculation on it always drafts, but some text is harder to guess.",
        batching=False,
    ),
    "machine": Cause(
        "Slower steps",
        "outside",
        "steps that were slower for the same work",
        "Look for other programs on the server's cores, and at --threads.",
        batching=False,
    ),
    "client": Cause(
        "Slow client",
        "outside",
        "waiting for its client to send or to read",
        "No setting of the server: look at the client, and at any proxy or network between.",
        batching=False,
    ),
}
GROUPS = tuple(dict.fromkeys(each.group for each in CAUSES.values()))
ONLY_IN_COMPARISONS = "prefix_cache", "depth", "no_drafts", "wrong_drafts", "machine"


def cause(name: str) -> Cause:
    """A later release may have written a cause that this one does not know."""
    return CAUSES.get(name) or Cause(name, "outside", name, "", batching=False)


def in_order(*amounts: Mapping[str, float]) -> list[str]:
    names = {name for each in amounts for name in each}
    return [name for name in CAUSES if name in names] + sorted(names - CAUSES.keys())


def batching_ms(amounts: Mapping[str, float]) -> float:
    return sum(ms for name, ms in amounts.items() if cause(name).batching)


def main_cause(amounts: Mapping[str, float]) -> str:
    """The largest on the larger side, so that batching can't hide by being in many parts."""
    is_batching = 2 * batching_ms(amounts) > sum(amounts.values())
    side = [name for name in amounts if cause(name).batching == is_batching]
    return max(side or amounts, key=amounts.__getitem__)


def duration(ms: float) -> str:
    if abs(ms) >= 999.5:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.0f} ms" if abs(ms) >= 9.95 else f"{ms:.1f} ms"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"
