import subprocess
import sys

import pytest

from rankwatch.watch import memory_shares
from rankwatch.watch.cgroups import MemoryScope
from rankwatch.watch.memory_sampler import MemorySampler, Target
from resource_tools import MIB, memory_cgroup

# 200 MiB shared with three forks, and a mapped file. Each line of input makes one fork copy or allocate.
FAMILY = """
import mmap, os, sys
shared = bytearray(b"x") * (200 << 20)
with open("file", "wb+") as file:
    file.truncate(100 << 20)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    sum(mapped[::4096])
for _ in range(3):
    if os.fork() == 0:
        os.write(1, b"%d\\n" % os.getpid())
        kept = []
        while order := os.read(0, 1):
            if order == b"c":
                shared[: 100 << 20 : 4096] = bytes(25600)
            elif order == b"d":
                shared[100 << 20 : 160 << 20 : 4096] = bytes(15360)
            else:
                kept.append(b"x" * (50 << 20))
            os.write(1, b"done\\n")
        os._exit(0)
for _ in range(3):
    os.wait()
"""


@pytest.fixture
def family(tmp_path):
    with memory_cgroup(2048 * MIB) as cgroup:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(cgroup.program(sys.executable, "-c", FAMILY), cwd=tmp_path, **pipes) as process:
            workers = frozenset(int(process.stdout.readline()) for _ in range(3))
            sampler = MemorySampler(MemoryScope(process.pid))
            sampler._credit = 2.0  # for a machine on which exact readings are slow
            sampler.targets = {0: Target(process.pid, workers)}

            def order(letter):
                process.stdin.write(letter)
                process.stdout.readline()

            yield sampler, order


def in_mib(sample):
    return {name: count if name == "worker_count" else count / MIB for name, count in sample["ranks"][0].items()}


def test_shared_pages_count_once_and_mapped_files_not_at_all(family):
    sampler, _ = family
    share = in_mib(sampler.sample(0))
    assert share["worker_count"] == 3
    assert 200 < share["own"] < 230
    assert share["workers"] < 15


def test_allocations_are_tracked_without_walking_page_tables(family, monkeypatch):
    sampler, order = family
    sampler.sample(0)
    monkeypatch.setattr(memory_shares, "_exact", lambda pid: pytest.fail("an exact reading"))
    order(b"a")
    share = in_mib(sampler.sample(2))
    assert 50 <= share["largest_worker"] <= share["workers"] < 65


def test_pages_that_a_worker_copies_are_noticed_though_its_resident_size_stays(family):
    sampler, order = family
    sampler.sample(0)
    order(b"c")
    share = in_mib(sampler.sample(2))
    assert 100 <= share["workers"] < 120
    assert 200 < share["own"] < 230


def test_further_copying_is_estimated_between_exact_readings(family, monkeypatch):
    sampler, order = family
    sampler.sample(0)
    order(b"c")
    sampler.sample(2)
    monkeypatch.setattr(memory_shares.RankMeter, "calibrate", lambda *args: None)
    order(b"d")
    assert in_mib(sampler.sample(4))["workers"] == pytest.approx(160, abs=15)


def test_exact_readings_stop_when_their_budget_is_spent(family, monkeypatch):
    sampler, _ = family
    clock, readings, sampler._credit = [0.0], [], 0.2

    def slow_reading(pid):
        clock[0] += 1.0  # as for 100 GB
        readings.append(pid)

    monkeypatch.setattr(memory_shares, "_exact", slow_reading)
    monkeypatch.setattr("time.thread_time", lambda: clock[0])
    for at in range(0, 600, 10):
        assert sampler.sample(at)["ranks"][0]["own"] > 200 * MIB
    assert len(readings) == 4
