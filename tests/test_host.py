"""Container limits, read from cgroup trees built for the test."""

import os

import pytest

from depthbatch.core import host

GB = 1 << 30
V1, V2 = "4:memory:/pod/app\n2:cpu,cpuacct:/pod/app\n", "0::/pod/app\n"


def tree(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}".strip() + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "200000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "max 100000"}, 64),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "9900000 100000"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (V1, {"cpu/pod/app/cpu.cfs_quota_us": -1, "cpu/pod/app/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.usable_cores(tree(tmp_path, membership, files)) == cores


def test_threads_follow_the_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7}, raising=False)
    assert host.usable_cores(tmp_path) == 3


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            V2,
            {
                "pod/app/memory.max": "max",
                "pod/app/memory.current": 1,
                "pod/memory.max": GB,
                "pod/memory.current": GB,
                "pod/memory.stat": "anon 5\nactive_file 300\ninactive_file 700",
            },
        ),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": GB,
                "memory/memory.usage_in_bytes": GB - 400,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 600",
            },
        ),
    ],
)
def test_free_memory_follows_the_limit(tmp_path, membership, files):
    assert host.free_memory(tree(tmp_path, membership, files)) == 1000
