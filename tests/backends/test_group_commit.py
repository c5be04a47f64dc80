import asyncio

import pytest

from backends.group_commit import GROUP_BYTES, GroupCommit
from tests.support.waiting import until
from world import Conflict, Unavailable


class Disk:
    def __init__(self):
        self.groups = []
        self.proceed = asyncio.Event()

    async def commit(self, group):
        self.groups.append(list(group))
        await self.proceed.wait()
        return [Conflict(request) if request == "bad" else request.upper() for request in group]


async def behind_one_write(disk, writes):
    group = GroupCommit(disk.commit)
    tasks = [asyncio.ensure_future(group.submit("first", "0", 1))]
    await until(lambda: disk.groups)
    tasks += [asyncio.ensure_future(group.submit(*write)) for write in writes]
    await asyncio.sleep(0)
    return group, tasks


async def test_writes_share_the_next_commit_and_keep_their_own_outcomes():
    disk = Disk()
    _, tasks = await behind_one_write(
        disk, [("a", "1", 1), ("bad", "2", 1), ("b", "1", 1), ("big", "3", GROUP_BYTES)]
    )
    tasks[0].cancel()
    disk.proceed.set()
    _, a, bad, b, big = await asyncio.gather(*tasks, return_exceptions=True)
    assert (a, type(bad), b, big) == ("A", Conflict, "B", "BIG")
    assert disk.groups == [["first"], ["a", "bad"], ["b"], ["big"]]


async def test_closing_leaves_nobody_waiting():
    group, tasks = await behind_one_write(Disk(), [("a", "1", 1)])
    await group.close()
    for task in tasks:
        with pytest.raises(Unavailable):
            await task


@pytest.mark.parametrize(
    ("writers", "write_time", "sizes"),
    [(100, 1, [100, 100, 50, 50]), (100, 9, [100] * 3), (100, 0.01, [100] * 3), (20, 1, [20] * 3)],
)
async def test_a_large_group_is_halved_only_if_it_keeps_coming_and_is_slower_than_storage(
    monkeypatch, writers, write_time, sizes
):
    now, groups = [0], []

    async def commit(group):
        groups.append(list(group))
        now[0] += write_time
        return group

    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])
        group = GroupCommit(commit)
        for _ in range(3):
            replies = await asyncio.gather(
                *(group.submit(number, str(number), 1) for number in range(writers))
            )
            assert replies == list(range(writers))
            now[0] += 5
    assert list(map(len, groups)) == sizes
    assert [number for each in groups for number in each] == 3 * list(range(writers))
