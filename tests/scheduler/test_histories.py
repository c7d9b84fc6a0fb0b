"""Seeded random histories of arrivals, exits, aborts, faults and pressure, against the oracle."""

import dataclasses
import random
from collections import Counter

import pytest

from depthbatch.core.protocol import ExitRule
from depthbatch.core.workloads import Workload
from tests.scheduler.fakes import FRAGILE, VOCABULARY, Rig, groups, layout, oracle


def random_workloads(rng):
    return {
        name: Workload(
            priority=rng.randrange(3),
            window_ms=rng.choice([0, 0, 3000]),
            adaptive_window=rng.random() < 0.5,
            max_batch_size=rng.choice([None, None, 1, 2]),
            queue_timeout_ms=rng.choice([None, None, None, 20_000]),
            min_share=rng.choice([0, 0.1, 0.3]),
            max_slowdown=rng.choice([1, 1.5, 4]),
            max_step_ms=rng.choice([None, None, 500, 3000]),
            target_ttft_ms=rng.choice([None, None, 3000, 100_000]),
            target_gap_ms=rng.choice([None, None, 500, 9000]),
            overload_queue_ms=rng.choice([2000, 50_000]),
            overload_exit_threshold=0.9,
        )
        for name in "abc"
    }


class ClockedRig(Rig):
    """Notes when each request came and went, by the rig's clock and not the scheduler's books."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.arrivals, self.ends = {}, {}
        for name in ("plan", "reconcile", "abort"):
            setattr(self.scheduler, name, self._noting_ends(getattr(self.scheduler, name)))

    def submit(self, *arguments, **settings):
        request = super().submit(*arguments, **settings)
        self.arrivals[request.id] = self.clock()
        return request

    def _noting_ends(self, method):
        def call(*arguments):
            result = method(*arguments)
            for finished in self.scheduler._output.finished:
                self.ends.setdefault(finished.id, self.clock())
            return result

        return call


def random_rig(rng):
    loops, window = rng.choice([1, 1, 2, 4]), rng.choice([3, 20])
    looped = rng.choice([[None], [None], [window], [window, None, 5]])
    is_long = window in looped and rng.random() < 0.6  # enough for a window to move
    policy = rng.choice(["depth"] * 8 + ["continuous"] * 2 + ["dynamic", "static", "none"])
    late, outer = rng.random() < 0.4, rng.choice([[], [], [None], [None, window]])
    # A coda that has a state cannot run again for a draft, and only looped models go without.
    states = rng.choice([0, 0, 4, 6, 40]) * (loops > 1 or not outer)
    shape = layout(
        seats=rng.choice([1, 3, 8]),
        rows=rng.choice([2, 5, 16, 64]),
        max_length=200 if is_long else 80,
        loops=loops,
        groups=groups(outer, looped),
        cache_tokens=rng.choice([170, 300, 800] if is_long else [40, 80, 120, 400]),
        states=states,
        keeps_last_loop=loops > 1 and rng.random() < 0.2,
        sublayers=1 if late or policy != "depth" else rng.choice([1, 3, 8]),
        expert_share=rng.choice([1, 0.1]),
        short_context=rng.choice([None, None, None, 40]),
    )
    return ClockedRig(
        shape,
        late=late,
        outer_cost=rng.choice([0, 0.1, 2]),
        row_cost=rng.choice([0, 0.2]),
        workloads=random_workloads(rng),
        policy=policy,
        speculation=rng.choice(["on", "auto", "off"]),
        prefix_caching=rng.random() < 0.8,
    )


def submit_random(rig, rng, texts):
    """Prompts begin like earlier prompts and replies, so that prefixes are often shared."""
    limit = rig.layout.max_length
    prompt = rng.choice(texts)[: rng.choice([0, 15, 16, 17, 32, 70, 120, 170])]
    prompt = (prompt + rng.choices(range(VOCABULARY), k=rng.randint(not prompt, 8)))[: limit - 1]
    may_exit = rig.layout.can_draft
    request = rig.submit(
        prompt,
        min(rng.choice([1, 5, 30, 80, 100]), limit - len(prompt)),
        depth=rng.choice([rig.layout.loops, rng.randint(1, rig.layout.loops)]),
        seed=rng.randrange(2) + rng.choice([0] * 9 + [FRAGILE]),
        stop_tokens=rng.choice([(), (), (0,)]),
        exit_rule=rng.choice(
            [None, *[ExitRule("", rng.choice([0.05, 0.5]), rng.randint(1, 2))] * may_exit]
        ),
        random_state=rng.random() < 0.1,
        workload=rng.choice("aabc"),
        owner=rng.choice("xxxy"),
        priority=rng.choice([0, 0, 0, -1, 5]),
        parent_id=rng.choice([None, 0, 1]),
        scores_prompt=rng.random() < 0.1,
        overload=rng.choice([None] * 4 + [(ExitRule("", 0, 1), 0.9)] * may_exit),
        least_depth=rng.choice([None] * 4 + [1]),
    )
    texts.append(prompt + oracle(request, rig.layout)[0])
    return request


def assert_it_got_its_due(rig, request, was_aborted):
    """Says whether overload moved its exit threshold."""
    finished, count = rig.finished[request.id], len(rig.tokens[request.id])
    moved = finished.exit_threshold != (request.exit_rule and request.exit_rule.threshold)
    if moved:
        assert request.overload and 0 < finished.exit_threshold <= 0.9
        request = dataclasses.replace(request, exit_rule=ExitRule("", finished.exit_threshold, 1))
    if finished.lowered_depth:
        assert request.least_depth <= finished.lowered_depth < request.depth
        request = dataclasses.replace(request, depth=finished.lowered_depth)
    tokens, depths = oracle(request, rig.layout, scores := [])
    assert (rig.tokens[request.id], rig.depths[request.id]) == (tokens[:count], depths[:count])
    if finished.reason == "abort":
        assert was_aborted
    elif finished.reason == "timeout":
        assert count == 0
    else:
        due = "length" if len(tokens) == request.max_tokens else "error"
        due = "stop" if set(tokens[-1:]) & set(request.stop_tokens) else due
        assert (finished.reason, count, rig.scores[request.id]) == (due, len(tokens), scores)
    waited = 1000 * (rig.ends[request.id] - rig.arrivals[request.id])
    assert sum(finished.explanation.causes.values()) == pytest.approx(waited, abs=0.02)
    return moved


def is_parked(seq):
    return bool(seq and seq.chunk_sublayer)


def play(seed):
    rng = random.Random(seed)
    rig, requests, aborted = random_rig(rng), [], set()
    texts = [rng.choices(range(VOCABULARY), k=200)]
    left, parked = rng.randint(2, 14), Counter()

    def arrive():
        requests.append(submit_random(rig, rng, texts))

    def disturb():
        if rng.random() < 0.2:
            aborted.add(victim := rng.randrange(len(requests)))
            parked["aborted"] += is_parked(rig.scheduler._seqs.get(victim))
            rig.engine.abort(victim)
        if rng.random() < 0.1:
            parked["reloaded"] += any(map(is_parked, rig.scheduler._seqs.values()))
            rig.scheduler.set_workloads(random_workloads(rng))

    def between_layers():
        if len(requests) < left + 6 and rng.random() < 0.1:
            arrive()
            disturb()

    def preempt(seq, reason, preempt=rig.scheduler._preempt):
        parked[reason] += is_parked(seq)
        preempt(seq, reason)

    rig.engine.listen = between_layers
    rig.scheduler._preempt = rig.scheduler._admission._preempt = preempt
    for _ in range(left):
        arrive()
        rig.step(rng.choice([0, 0, 1, 4, 25]))
        disturb()
        rig.scheduler.check_integrity()
    rig.drain()

    rig.scheduler.check_integrity()
    cache = rig.scheduler.cache
    assert cache.available == rig.layout.slots
    assert not cache.states or cache.states.pool.available == rig.layout.states
    assert (rig.scheduler.running, rig.scheduler.waiting) == (0, 0)
    for call in rig.stages.core_calls:
        assert len(call) <= rig.layout.rows
        assert len({request_id for request_id, _, _ in call}) <= rig.layout.seats
    moved = [assert_it_got_its_due(rig, request, request.id in aborted) for request in requests]
    ends = rig.finished.values()
    return Counter(
        +parked,
        moved=sum(moved),
        lowered=sum(bool(end.lowered_depth) for end in ends),
        stepped_in=rig.stages.parked_rows,
        failures=sum(end.reason == "error" for end in ends),
        scored=sum(map(bool, rig.scores.values())),
        preemptions=sum(end.timings.preemptions for end in ends),
        hits=sum(end.cached_tokens > 0 for end in ends),
        snapshot_hits=sum(end.cached_tokens > 0 for end in ends) * bool(cache.states),
        window_hits=sum(rig.layout.window_start(end.cached_tokens) > 0 for end in ends),
        aborts=sum(end.reason == "abort" for end in ends),
        timeouts=sum(end.reason == "timeout" for end in ends),
        kept=sum(end.timings.drafts.kept for end in ends),
        dropped=sum(end.timings.drafts.made - end.timings.drafts.kept for end in ends),
    )


@pytest.mark.parametrize("first", range(0, 300, 150))
def test_random_histories(first):
    seen = Counter()
    for seed in range(first, first + 150):
        try:
            seen += play(seed)
        except Exception as error:
            error.add_note(f"in play({seed})")
            raise
    assert len(seen) >= 16 and min(seen.values()) > 0, seen


def outlast_a_flood(seed):
    """Says whether the flood preempted anything."""
    rng = random.Random(seed)
    rig, texts = random_rig(rng), [rng.choices(range(VOCABULARY), k=70)]
    workloads = {
        name: dataclasses.replace(workload, min_share=rng.choice([0.1, 0.2]), queue_timeout_ms=None)
        for name, workload in random_workloads(rng).items()
    }
    flood = Workload(priority=-1, max_slowdown=rng.choice([1, 1.5]))
    rig.scheduler.set_workloads(workloads | {"flood": flood})
    clients, flooding = rng.choice([1, 3, 12]), []
    length = rng.choice([1, 10, rig.layout.max_length - 10])
    requests = [submit_random(rig, rng, texts) for _ in range(rng.randint(1, 3))]
    # Each of its rows could take a step of its own.
    rows = sum((len(each.prompt) + each.max_tokens) * each.depth for each in requests)
    for _ in range(100 + 40 * rows):
        flooding = [each for each in flooding if each.id not in rig.finished]
        while len(flooding) < clients:
            prompt = rng.choices(range(VOCABULARY), k=length)
            flooding.append(rig.submit(prompt, rng.randint(1, 5), workload="flood"))
        rig.step()
        if all(request.id in rig.finished for request in requests):
            break
    for request in requests:
        assert request.id in rig.finished, "it starves"
        assert_it_got_its_due(rig, request, was_aborted=False)
    return any(rig.finished[request.id].timings.preemptions for request in requests)


def test_every_request_ends_while_higher_priorities_keep_coming():
    preempted = 0
    for seed in range(40):
        try:
            preempted += outlast_a_flood(seed)
        except Exception as error:
            error.add_note(f"in outlast_a_flood({seed})")
            raise
    assert preempted > 8
