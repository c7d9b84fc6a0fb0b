"""What a request's time can go to, in words, and the setting that would change each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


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
        "work outside the engine: parsing, tokenizing, checking schemas and writing the reply",
        "Send token ids or ask for fewer logprobs, or leave the HTTP process a core (--threads).",
        batching=False,
    ),
    "schema": Cause(
        "Compiling its schema",
        "outside",
        "waiting for its schema to compile",
        "Use a smaller schema, or fewer tools.",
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
        "Lower --max-num-batched-tokens, or max_step_ms in the workload that was running.",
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
        "Raise --max-num-seqs, and max_batch_size in [workloads.{workload}] if that is as low.",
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
        "Raise min_share in [workloads.{workload}], or send it in a workload of higher priority.",
    ),
    "other_model": Cause(
        "Another model",
        "queue",
        "making way for another model of this server",
        "Send that model's bulk work in a workload of lower priority, and lower max_slowdown in"
        " [workloads.{workload}].",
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
        "Set a lower target_gap_ms or max_step_ms in [workloads.{workload}], or send it in a"
        " workload of higher priority than theirs.",
    ),
    "neighbours": Cause(
        "Neighbours' replies",
        "neighbours' replies",
        "other requests' replies, which stretched its steps",
        "Send it in a workload of higher priority than theirs, or lower --max-num-seqs, which makes"
        " more requests wait to start.",
    ),
    "preemption": Cause(
        "Preemption",
        "preemption",
        "being preempted, and computing again what it had lost",
        "Raise --kv-cache-tokens. If a higher priority took its place, raise --max-num-seqs.",
    ),
    "own_choices": Cause(
        "Its other choices",
        "own length",
        "its own other choices and prompts, which took the room or stretched its steps",
        "Lower n, or send fewer prompts in one request.",
        batching=False,
    ),
    "own_reply": Cause(
        "Its own reply",
        "own length",
        "writing its own reply",
        "Ask for a shorter reply, or lower max_tokens.",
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
        "Slow machine",
        "outside",
        "a slow or stalled machine: the engine lost its CPU, or its steps took longer than usual",
        "Look for other programs on the server's cores or GPU, swapping, a paused process, and a"
        " CPU quota below --threads.",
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
_GO_FIRST = "Send it in a workload of higher priority than theirs."
_STRETCH = "Lower max_slowdown in [workloads.{workload}], or min_share in theirs."
_PREEMPTED = "being preempted {}, and computing again what it had lost"
_KEEP = " Or raise min_share in [workloads.{workload}]."
# Where a cause has several remedies, a record's `reasons` tell which. Each is a phrase and advice.
REASONS = {
    "places.workload": (
        "waiting for a place within its workload's max_batch_size",
        "Raise max_batch_size in [workloads.{workload}].",
    ),
    "prompts.ahead": ("other requests' prompts, which took the rows that it needed", _GO_FIRST),
    "prompts.lower": ("prompts of a lower priority, which stretched its steps", _STRETCH),
    "neighbours.ahead": ("other requests' replies, which took the rows that it needed", _GO_FIRST),
    "neighbours.lower": ("replies of a lower priority, which stretched its steps", _STRETCH),
    "preemption.cache": (_PREEMPTED.format("when the cache ran out"), "Raise --kv-cache-tokens."),
    "preemption.priority_seat": (
        _PREEMPTED.format("by a higher priority that needed its place"),
        f"Raise --max-num-seqs.{_KEEP}",
    ),
    "preemption.priority_cache": (
        _PREEMPTED.format("by a higher priority that needed its cache"),
        f"Raise --kv-cache-tokens.{_KEEP}",
    ),
    "preemption.long_context": (
        "computing its text again, since this model changes its positions past a set length",
        "Keep prompt and reply within original_max_position_embeddings of the model's config.",
    ),
    "preemption.key": (
        _PREEMPTED.format("for an API key that had fewer places"),
        "Keep fewer requests of this key open, or raise whichever is full: --max-num-seqs,"
        " max_batch_size in [workloads.{workload}] or --kv-cache-tokens.",
    ),
}
GROUPS = tuple(dict.fromkeys(each.group for each in CAUSES.values()))
ONLY_IN_COMPARISONS = "prefix_cache", "depth", "no_drafts", "wrong_drafts"


def cause(name: str) -> Cause:
    """A later release may have written a cause that this one does not know."""
    return CAUSES.get(name) or Cause(name, "outside", name, "", batching=False)


def with_reason(name: str, ms: float, reasons: Mapping[str, float]) -> Cause:
    """A cause that took `ms`, in the words of its largest reason. What none claims is plain."""
    own = {key: part for key, part in reasons.items() if key.startswith(f"{name}.")}
    own[name] = ms - sum(own.values())
    if (largest := max(own, key=own.__getitem__)) not in REASONS:
        return cause(name)
    phrase, setting = REASONS[largest]
    return replace(cause(name), phrase=phrase, setting=setting)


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
