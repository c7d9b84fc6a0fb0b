"""A minimum share is kept, and not overdrawn, under chat that never ends. On the fake model."""

import itertools
import random

import pytest

from depthbatch.core.workloads import Workload
from tests.scheduler.fakes import VOCABULARY, Rig, layout

# What is short: the engine's sizes, how many chats are open, and their prompts' length.
SHORTAGES = {
    "seats": ({"seats": 4}, 4, 30),
    "the only seat": ({"seats": 1}, 2, 30),
    "cache": ({"cache_tokens": 260}, 1, 50),
    "rows": ({"seats": 16, "rows": 16}, 8, 100),
}


def two_classes(shortage, loops=1, share=0.1, max_slowdown=1.5):
    workloads = {
        "interactive": Workload(max_slowdown=max_slowdown),
        "bulk": Workload(priority=10, min_share=share),
    }
    shape = layout(loops=loops, max_length=260, **SHORTAGES[shortage][0])
    return Rig(shape, row_cost=0.2, workloads=workloads)


def chat(rig, shortage):
    """Yields after each step. A client sends again a step after its reply, as over HTTP."""
    _, clients, length = SHORTAGES[shortage]
    rng, chats = random.Random(0), []
    while True:
        while len(chats) < clients:
            chats.append(rig.submit(rng.choices(range(VOCABULARY), k=length), 10).id)
        gone = [each for each in chats if each in rig.finished]
        rig.step()
        chats = [each for each in chats if each not in gone]
        yield


@pytest.mark.parametrize(("loops", "max_slowdown"), [(1, 1), (4, 1.5)])
@pytest.mark.parametrize("lengths", [(220, 5), (220, 30), (5, 40)])
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_it_ends_within_twice_the_time_that_its_share_allows(
    shortage, lengths, loops, max_slowdown
):
    def seconds(beside_chat):
        rig = two_classes(shortage, loops, max_slowdown=max_slowdown)
        steps = chat(rig, shortage) if beside_chat else (rig.step() for _ in itertools.count())
        for _ in range(20 * beside_chat):
            next(steps)
        began, bulk = rig.clock(), rig.submit([1] * lengths[0], lengths[1], workload="bulk")
        for _ in itertools.islice(steps, 10_000):
            if bulk.id in rig.finished:
                return rig.clock() - began
        raise AssertionError("it starves")

    assert seconds(beside_chat=True) <= 2 * seconds(beside_chat=False) / 0.1


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_backlog_gets_its_share_and_chat_keeps_the_rest(shortage):
    def ended(share):
        rig = two_classes(shortage, share=share, max_slowdown=1)
        steps, rng = chat(rig, shortage), random.Random(1)
        for _ in range(150 if share else 0):
            rig.submit(rng.choices(range(VOCABULARY), k=60), 4, workload="bulk")
        while rig.clock() < 4000:
            next(steps)
        workloads = [end.timings.workload for end in rig.finished.values()]
        return workloads.count("interactive"), workloads.count("bulk")

    (alone, _), (chats, bulk) = ended(0), ended(0.2)
    # A bulk request takes 12 to 16 seconds, by how full its steps are.
    assert bulk >= 0.75 * 0.2 * 4000 / 16
    assert chats >= 0.65 * alone


def test_a_share_of_zero_is_strict_priority():
    rig = two_classes("seats", share=0, max_slowdown=1)
    bulk = rig.submit([1] * 30, 10, workload="bulk")
    for _ in range(40):
        rig.submit([2] * 6, 10)
    rig.drain()
    assert list(rig.finished)[-1] == bulk.id


def test_a_request_priority_orders_only_its_own_key():
    rig = Rig(layout(seats=1))
    rig.submit([1], 5, owner="ann")
    rig.step()
    for owner, priority, length in [("bob", 9, 1), ("ann", 5, 1), ("ann", -3, 200), ("ann", 0, 1)]:
        rig.submit([2] * length, 2, owner=owner, priority=priority)
    rig.drain()
    assert list(rig.finished) == [0, 1, 3, 4, 2]


def test_only_requests_of_one_salt_share_a_prefix():
    rig = Rig(layout(), share_prefixes=True)
    for salt in ("south", "north", "", "north"):
        rig.submit([1] * 40, 1, cache_salt=salt)
        rig.drain()
    assert [end.cached_tokens for end in rig.finished.values()] == [0, 0, 0, 32]
