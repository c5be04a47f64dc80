import asyncio

from tests.support.waiting import forever


def intercept(facet, name, around):
    """Route calls of a World's method through `await around(original, *args)`."""
    original = getattr(facet, name)
    setattr(facet, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def record_calls(facet, name):
    """A list that gets `(arguments, reply)` for each call that returns."""
    calls = []

    async def around(original, *args, **kwargs):
        reply = await original(*args, **kwargs)
        calls.append((args, reply))
        return reply

    intercept(facet, name, around)
    return calls


def crash_after(write, *methods):
    """An event that is set when call number `write` of these `(facet, name)` methods is done.

    It never returns.
    """
    crashed, count = asyncio.Event(), 0

    async def around(original, *args):
        nonlocal count
        reply = await original(*args)
        if (count := count + 1) == write:
            crashed.set()
            await forever()
        return reply

    for facet, name in methods:
        intercept(facet, name, around)
    return crashed


def drop_hints(world):
    world.hints.publish = lambda topic: None
