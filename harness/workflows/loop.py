"""The event loop of one workflow: a queue of callbacks, and timers that fire only when told to.

It has no selector and no clock of its own, so what its tasks do depends only on what is fed to it
and in what order.
"""

import asyncio
import functools
import heapq
import itertools
import math
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextvars import Context
from typing import Any, NoReturn

from harness.errors import NotReplayable, logger
from harness.runs.storage import ReplayedLoop

MAX_CALLBACKS = 1_000_000
"""Code that runs this many callbacks without going idle is spinning, and would hang its worker."""

_DISCARD_ROUNDS = 10_000
"""Each round unwinds one `await` of clean-up code in each task."""

# Since Python 3.14 the current task belongs to the thread, so the worker's task has to step aside.
_enter_task, _leave_task = asyncio.tasks._enter_task, asyncio.tasks._leave_task


class _Task(asyncio.Task[Any]):
    """A task whose hash is the same on every replay.

    Task groups and `asyncio.wait` keep tasks in sets, and the hash decides the order of a set.
    """

    def __init__(self, number: int, coroutine: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


def _set_or_order(items: Iterable[Any] = ()) -> Any:
    """Stand in for `set` in `asyncio.tasks`, where `as_completed` starts its coroutines from one.

    A coroutine's hash is its address, so that order would differ on replay. Outside workflow code,
    and for all but bare awaitables, this is `set`.
    """
    if type(asyncio._get_running_loop()) is not WorkflowLoop:
        return set(items)
    listed = list(items)
    if all(map(asyncio.isfuture, listed)):
        return set(listed)
    return dict.fromkeys(listed)


class WorkflowLoop(ReplayedLoop):
    """Runs one workflow's tasks, from inside a task of the worker's own loop."""

    def __init__(self, owner: Any) -> None:
        vars(asyncio.tasks).setdefault("set", _set_or_order)
        self.owner = owner
        self._outer = asyncio.get_running_loop()
        self.now = 0
        """Milliseconds since the epoch, as of the latest record that the code was handed."""
        self.task_numbers = itertools.count()
        self._ready: deque[asyncio.Handle] = deque()
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._timer_numbers = itertools.count()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._discarding = False
        self._closed = False
        _undiscarded_loops().add(self)

    def run_until_idle(self) -> None:
        ready = self._ready
        if not ready:
            return
        outer = self._outer
        task = asyncio.current_task(outer)
        hooks = sys.get_asyncgen_hooks()
        assert task is not None
        _leave_task(outer, task)
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._finalise)
        try:
            for _ in range(MAX_CALLBACKS):
                if not ready:
                    return
                handle = ready.popleft()
                try:
                    if not handle._cancelled:
                        handle._run()
                except SystemExit:
                    continue  # The task that raised it has failed with it. The worker goes on.
            raise NotReplayable(
                "The workflow spins without waiting for a step, a timer or a signal."
            )
        finally:
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer)
            _enter_task(outer, task)

    def next_timer(self) -> float | None:
        """Return when the first timer is due, which is infinity for one that never is."""
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        if not self._timers:
            return None
        return self._timers[0][0]

    def fire(self, due: int) -> bool:
        """Queue the callback of the first timer set for `due`, and return whether there is one."""
        if self.next_timer() == due:
            self._ready.append(heapq.heappop(self._timers)[2])
            return True
        # A newer version of the code can have earlier timers, which the log never saw.
        timer = min(
            (timer for timer in self._timers if timer[0] == due and not timer[2].cancelled()),
            default=None,
        )
        if timer is None:
            return False
        self._timers.remove(timer)
        heapq.heapify(self._timers)
        self._ready.append(timer[2])
        return True

    def discard(self) -> None:
        """Unwind every task, so that the garbage collector finishes none on the real loop."""
        self._discarding = True
        for _ in range(_DISCARD_ROUNDS):
            for task in list(self._tasks):
                task.cancel()
            try:
                self.run_until_idle()
            except NotReplayable:
                break
            if not self._tasks:
                break
        if self._tasks:
            logger.warning(
                "Workflow code goes on however often it is cancelled, so its memory cannot be "
                "freed."
            )
        else:
            _undiscarded_loops().discard(self)
        # Without the cycle, the run's memory is freed at once and not by the garbage collector.
        self.owner = None
        self._closed = True
        self._ready.clear()
        self._timers.clear()

    def _finalise(self, generator: AsyncGenerator[Any, Any]) -> None:
        if not self._closed:
            self.create_task(generator.aclose())

    # What asyncio asks of a loop

    def time(self) -> float:
        return self.now / 1000

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        due = math.inf
        if when <= 1e12:
            due = max(round(max(when, 0) * 1000), self.now + 1)
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (due, next(self._timer_numbers), handle))
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """Do nothing. A cancelled timer is dropped when it reaches the top of the heap."""

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = _Task(next(self.task_numbers), coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def get_task_factory(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._discarding:
            logger.warning(
                "In workflow code: %s", context.get("message"), exc_info=context.get("exception")
            )


@functools.cache
def _undiscarded_loops() -> set[WorkflowLoop]:
    """Return the set that keeps the tasks of workflows from ever being finalised, even at exit.

    Finalising a task would resume its code with no journal, and run the steps in its `finally`
    blocks for real. A global variable would not do, as Python clears those when it exits.
    """
    import ctypes

    loops: set[WorkflowLoop] = set()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loops))
    return loops


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise NotReplayable(
        "Workflow code cannot use threads, sockets or processes. Move that work into a @step."
    )


for _name, _method in vars(asyncio.AbstractEventLoop).items():
    # All that a loop does beyond callbacks and timers reaches outside.
    if callable(_method) and _name not in vars(WorkflowLoop):
        setattr(WorkflowLoop, _name, _refuse)
