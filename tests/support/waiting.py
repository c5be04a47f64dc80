import asyncio
import inspect


async def until(condition, timeout=60):
    """The first true value of a plain or async function."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.005)


def written(path):
    """A condition.

    That the file exists is too little: a kill could fall between its creation and the write.
    """
    return lambda: path.exists() and path.stat().st_size


async def reaches(handle, status):
    async def check():
        return await handle.status() == status

    await until(check)


async def logged(handle, type, count=1):
    """The events of a type, once there are that many."""

    async def check():
        found = await events_of(handle, type)
        return found if len(found) >= count else None

    return await until(check)


async def events_of(handle, type):
    return [event for event in await handle.events() if event.type == type]


async def forever():
    await asyncio.Event().wait()
