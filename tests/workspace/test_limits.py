"""Each command here is small and ends by itself, so a limit that fails does the machine no harm."""

import os
import shlex
import sys

import pytest

from harness import sandbox
from tests.support.agents import said
from world import Invalid

MEGABYTE = 1_000_000


def python(code):
    code = f"import mmap, os, threading, time\n{code}"
    return shlex.join([os.path.realpath(sys.executable), "-c", code])


HOLD_40_MB = python("data = b'x' * 40_000_000; time.sleep(20)")
THREADS = "for _ in range({}): threading.Thread(target=time.sleep, args=[20], daemon=True).start()"
OVER_A_LIMIT = {
    "one process": (python("data = b'x' * 200_000_000; time.sleep(20)"), "bytes of memory"),
    "several processes": (f"for i in 1 2 3 4; do {HOLD_40_MB} & done; wait", "bytes of memory"),
    "tmp": ("for i in $(seq 20); do head -c 9M /dev/zero > /tmp/$i; done", "bytes of memory"),
    "shm": ("for i in $(seq 20); do head -c 9M /dev/zero > /dev/shm/$i; done", "bytes of memory"),
    "processes": ("for i in $(seq 60); do sleep 20 & done", "30 processes"),
    "threads": (python(f"try:\n {THREADS.format(60)}\nfinally: time.sleep(20)"), "30 processes"),
    "disk": (
        "mkdir .venv; for i in $(seq 40); do head -c 5M /dev/zero > .venv/$i; sleep 0.05; done",
        "bytes of disk",
    ),
}


@pytest.fixture
async def session(runtime, coder, bubblewrap):
    limits = {"max_memory": 100 * MEGABYTE, "max_processes": 30, "max_disk": 20 * MEGABYTE}
    agent = coder(sandbox(expose=[sys.base_prefix], **limits))
    async with runtime(agent) as running:
        yield await running.session(agent)


@pytest.mark.parametrize("case", OVER_A_LIMIT)
async def test_a_command_that_passes_a_limit_is_stopped_and_the_next_one_runs(session, case):
    command, limit = OVER_A_LIMIT[case]
    told = await said(session, f"{command}; sleep 20; echo survived")
    assert limit in told
    assert "survived" not in told
    assert await said(session, "rm -rf .venv; echo next") == "next\n"


async def test_no_one_file_is_larger_than_the_disk_limit(session):
    command = "{ head -c 30M /dev/zero > /tmp/a; } 2>&-; wc -c < /tmp/a"
    assert await said(session, command) == "20000000\n"


async def test_memory_that_is_only_reserved_or_is_shared_after_a_fork_is_no_excess(session):
    code = (
        "reserved = mmap.mmap(-1, 10**9, mmap.MAP_PRIVATE); data = b'x' * 40_000_000\n"
        "os.fork(); os.fork(); time.sleep(0.5)"
    )
    assert await said(session, f"{python(code)}; echo survived") == "survived\n"


async def test_there_are_limits_by_default(runtime, coder, bubblewrap):
    workspace = sandbox(expose=[sys.base_prefix])
    async with runtime(agent := coder(workspace)) as running:
        many_threads = python(f"try:\n {THREADS.format(1100)}\nfinally: time.sleep(20)")
        assert "1024 processes" in await said(await running.session(agent), many_threads)


@pytest.mark.parametrize("option", ["max_memory", "max_processes", "max_disk"])
def test_a_limit_that_would_not_hold_is_invalid(option):
    with pytest.raises(Invalid, match=option):
        sandbox(**{option: None})
    with pytest.raises(Invalid, match="provider"):
        sandbox(provider=object, **{option: 100})
