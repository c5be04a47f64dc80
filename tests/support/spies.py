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


def drop_hints(world):
    world.hints.publish = lambda topic: None
