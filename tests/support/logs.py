from harness.agents.fold import FULL_CONVERSATION
from harness.engine.folding import read_tail
from harness.runs.storage import Storage


async def whole_history(world, run):
    """Return every record of a session and its ancestors, but for snapshots."""
    _, records = await read_tail(Storage(world), run, run.last_seq, FULL_CONVERSATION)
    return records
