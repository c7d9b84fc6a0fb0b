"""Records become verdicts: on one request, on two, or on the tail of many. All as plain JSON."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from depthbatch.observe.attainment import Tally, describe_targets
from depthbatch.observe.causes import (
    GROUPS,
    batching_ms,
    cause,
    duration,
    in_order,
    main_cause,
    with_reason,
)
from depthbatch.observe.profile import Amounts, Profile, difference
from depthbatch.observe.record import Record

Json = dict[str, Any]
_Group = tuple[str, str]

_TAIL = 0.1
_ALIKE = 1.1  # times that are within this factor have no difference to explain
_WORTH_SAYING = 0.2  # of the time
_ENDINGS = {
    "refused": "It was refused",
    "timeout": "It timed out in the queue",
    "aborted": "It was given up by its caller",
    "failed": "It failed",
}


def explain_one(record: Record) -> Json:
    waterfall, start = [], 0.0
    for name in in_order(record.causes):
        ms = record.causes[name]
        waterfall.append(_named(name) | {"start_ms": round(start, 3), "ms": ms})
        start += ms
    if record.timings is None:  # the engine has nothing to say of it
        verdict = _no_verdict(_ending(record))
    else:
        verdict = _verdict("{} of {}", record.causes, record.workload, Profile.of(record))
        verdict["sentence"] = f"{_ending(record)} {verdict['sentence']}".lstrip()
        if verdict["cause"] == "own_reply" and record.depth > 1:
            verdict["setting"] += f" {cause('depth').setting}"
        if asked := record.requested_depth:
            verdict["sentence"] += f" Overload lowered its depth from {asked} to {record.depth}."
    fields = dataclasses.asdict(record)
    del fields["text"]
    return {
        "id": record.id,
        "verdict": verdict,
        "waterfall": waterfall,
        "targets": describe_targets(record),
        "record": fields,
    }


def explain_two(first: Record, second: Record) -> Json:
    slower, faster = sorted((first, second), key=lambda record: -record.total_ms)
    slow, fast = Profile.of(slower), Profile.of(faster)
    extra = difference(slow, fast)
    if unrun := [record for record in (first, second) if record.timings is None]:
        verdict = _no_verdict(f"{unrun[0].id} never ran. {_ending(unrun[0])}")
    elif slow.total_ms <= _ALIKE * fast.total_ms:
        times = f"{duration(first.total_ms)} and {duration(second.total_ms)}"
        verdict = _no_verdict(f"They took about as long: {times}.")
    else:
        verdict = _verdict("{} more", _positive(extra), slower.workload, slow, fast)
        place = "The second" if slower is second else "The first"
        name = place if first.id == second.id else slower.id
        longer = f"{name} took {duration(slow.total_ms - fast.total_ms)} longer."
        verdict["sentence"] = f"{longer} {verdict['sentence']}"
    sign = 1 if slower is second else -1
    facts = _facts(first), _facts(second)
    return {
        "verdict": verdict,
        "causes": [
            _named(name)
            | {
                "ms": [record.causes.get(name, 0) for record in (first, second)],
                "difference_ms": round(sign * extra.get(name, 0), 3),
            }
            for name in in_order(extra, slow.causes, fast.causes)
        ],
        "differences": {
            name: [value, facts[1][name]]
            for name, value in facts[0].items()
            if value != facts[1][name]
        },
        "requests": [explain_one(first), explain_one(second)],
    }


def explain_many(records: Iterable[Record], since: float, until: float) -> Json:
    """By workload and model, since a quick model would hide the tail of a slow one."""
    statuses: defaultdict[_Group, Counter[str]] = defaultdict(Counter)
    errors: defaultdict[_Group, Counter[str]] = defaultdict(Counter)
    durations: defaultdict[_Group, list[tuple[float, str]]] = defaultdict(list)
    ran: defaultdict[_Group, list[Profile]] = defaultdict(list)
    first_tokens: defaultdict[_Group, list[float]] = defaultdict(list)
    targets: defaultdict[_Group, Tally] = defaultdict(Tally)
    for record in records:
        group = record.workload, record.model
        statuses[group][record.status] += 1
        durations[group].append((record.total_ms, record.id))
        targets[group].add(record)
        if record.status != "ok":
            errors[group][record.error_reason] += 1
        if record.timings:  # those that timed out or were given up are often the slowest
            ran[group].append(Profile.of(record))
            if record.completion_tokens:
                first_tokens[group].append(record.timings.ttft_ms)
    workloads = []
    for group, counts in sorted(statuses.items()):
        profiles = sorted(ran[group], key=lambda profile: -profile.total_ms)
        ranked = sorted(durations[group], key=lambda pair: -pair[0])
        summary = {
            "workload": group[0],
            "model": group[1],
            "statuses": dict(counts),
            "errors": dict(errors[group].most_common()),
            "total_ms": percentiles(each.total_ms for each in profiles),
            "ttft_ms": percentiles(first_tokens[group]),
            "targets": targets[group].summary(),
            "slowest": [request_id for _, request_id in ranked[:3]],
        }
        workloads.append(summary | _explain_tail(group[0], profiles))
    return {"since": since, "until": until, "workloads": workloads}


def percentiles(values: Iterable[float]) -> dict[str, float] | None:
    """By nearest rank, as in `bench`."""
    if not (ranked := sorted(values)):
        return None
    return {f"p{p}": ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 90, 99)}


def _explain_tail(workload: str, slowest_first: Sequence[Profile]) -> Json:
    if not (count := len(slowest_first)):
        verdict = _no_verdict("None of them ran.")
        return {"tail_requests": 0, "verdict": verdict, "tail": [], "groups": {}}
    in_tail = math.ceil(count * _TAIL)
    tail, usual = Profile.mean(slowest_first[:in_tail]), Profile.mean(slowest_first[count // 2 :])
    who = f"The slowest {in_tail:,} of {count:,} took {duration(tail.total_ms)}"
    if tail.total_ms <= _ALIKE * usual.total_ms:
        shared = tail.causes
        verdict = _verdict("{} of {}", shared, workload, tail)
        opening = f"{who}, much like the rest." if count > 1 else "Only one ran."
    else:
        shared = _positive(difference(tail, usual))
        verdict = _verdict("{} more", shared, workload, tail, usual)
        opening = f"{who}, and the faster half {duration(usual.total_ms)}."
    verdict["sentence"] = f"{opening} {verdict['sentence']}"
    total = sum(shared.values()) or 1
    rows = [
        _named(name)
        | {
            "usual_ms": round(usual.ms(name), 3),
            "tail_ms": round(tail.ms(name), 3),
            "blamed_ms": round(shared.get(name, 0), 3),
            "share": round(shared.get(name, 0) / total, 4),
        }
        for name in in_order(shared, tail.causes, usual.causes)
    ]
    groups = {
        group: round(sum(row["share"] for row in rows if row["group"] == group), 4)
        for group in GROUPS
    }
    return {"tail_requests": in_tail, "verdict": verdict, "tail": rows, "groups": groups}


def _verdict(
    amount: str, causes: Amounts, workload: str, profile: Profile, other: Profile | None = None
) -> Json:
    if not (total := sum(causes.values())):
        return _no_verdict("No time was measured.")
    name = main_cause(causes)
    main = with_reason(name, profile.ms(name), profile.reasons)
    batching = batching_ms(causes) / total
    amount = amount.format(duration(causes[name]), duration(total))
    whole = "the difference" if other else "the time"
    if other and not main.batching and 2 * batching_ms(profile.causes) > profile.total_ms:
        whole += f", though for {batching_ms(profile.causes) / profile.total_ms:.0%} of the time"
    blame = "Batching is the cause" if main.batching else "Batching is not the cause"
    sentence = f"{amount} went to {main.phrase}{profile.evidence(name, other)}."
    sentence += f" {blame}: it accounts for {batching:.0%} of {whole}."
    if name != "machine" and (slow := causes.get("machine", 0) / total) >= _WORTH_SAYING:
        sentence += f" The machine was slow too, which accounts for {slow:.0%}."
    return {
        "cause": name,
        "share": round(causes[name] / total, 4),
        "batching": main.batching,
        "batching_share": round(batching, 4),
        "sentence": sentence,
        "setting": main.setting.format(workload=workload),
    }


def _no_verdict(sentence: str) -> Json:
    shares = {"share": 0, "batching": False, "batching_share": 0}
    return {"cause": None, **shares, "sentence": sentence, "setting": ""}


def _ending(record: Record) -> str:
    if record.status == "ok":
        return ""
    reason = f": {record.error.rstrip('.')}" if record.error else ""
    return f"{_ENDINGS[record.status]} after {duration(record.total_ms)}{reason}."


def _positive(amounts: Amounts) -> Amounts:
    return {name: ms for name, ms in amounts.items() if ms > 0}


def _named(name: str) -> Json:
    known = cause(name)
    return {"cause": name, "label": known.label, "group": known.group, "batching": known.batching}


def _facts(record: Record) -> Json:
    names = "status", "model", "workload", "key", "streamed", "choices", "prompt_tokens"
    more = "cached_tokens", "completion_tokens", "depth", "exit_threshold"
    facts = {name: getattr(record, name) for name in (*names, *more)}
    timings = record.timings
    return facts | {
        "mean_depth": timings and timings.mean_depth,
        "mean_batch_size": timings and timings.batch_size.mean,
        "preemptions": timings and timings.preemptions,
        "drafts_kept": timings and timings.drafts.kept,
    }
