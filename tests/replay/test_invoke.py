import asyncio
import inspect
import threading

import pytest

from harness.engine.calls import invoke
from tests.support.waiting import forever, until


@pytest.mark.parametrize("returns_first", [False, True])
async def test_a_coroutine_from_an_abandoned_thread_is_closed_unstarted(returns_first):
    entered, release, made = threading.Event(), threading.Event(), forever()

    def wrapper():
        entered.set()
        assert release.wait(60)
        return made

    invoking = asyncio.create_task(invoke(wrapper))
    await until(entered.is_set)
    if returns_first:
        # The loop is held until the thread has handed its value over, so the cancel comes between
        # the two.
        loop, handed = asyncio.get_running_loop(), threading.Event()
        with pytest.MonkeyPatch.context() as patch:
            hand = loop.call_soon_threadsafe
            patch.setattr(loop, "call_soon_threadsafe", lambda *args: (hand(*args), handed.set()))
            release.set()
            assert handed.wait(60)
    invoking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await invoking
    release.set()
    await until(lambda: inspect.getcoroutinestate(made) == inspect.CORO_CLOSED, timeout=20)
