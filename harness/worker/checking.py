"""Replaying open runs against new code, with no lease, no write and no effect."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from harness.client.listing import all_runs
from harness.client.retention import is_open
from harness.errors import Diverged, describe, summarise
from harness.host import Host
from harness.log.cache import StateCache
from harness.log.reader import started_of
from harness.log.tenure import Tenure
from harness.log.writer import LogWriter
from harness.replay.journal import Journal
from harness.status import FINISHED, Status
from world import Claim, Corrupt, Lease, NotFound, Run, RunQuery, WorldError


async def check_runs(host: Host) -> AsyncIterator[tuple[Run, str | None]]:
    """Each open run of the host's definitions, with the reason if it would block."""
    query = RunQuery(
        list(host.definitions), [status.value for status in Status if status not in FINISHED]
    )
    async for run in all_runs(host.world, query):
        if is_open(run) or run.definition.startswith("entity:"):
            with suppress(NotFound):
                yield run, await _replay(replace(host, states=StateCache()), run)


async def unknown_definitions(host: Host) -> Counter[str]:
    """How many open runs each definition has that the host lacks.

    It may have been renamed, or be another app's.
    """
    query = RunQuery(statuses=[status.value for status in Status if status not in FINISHED])
    runs = all_runs(host.world, query)
    return Counter(
        [
            run.definition
            async for run in runs
            if is_open(run) and run.definition not in host.definitions
        ]
    )


async def _replay(host: Host, run: Run) -> str | None:
    # No lease has the token 0.
    tenure = Tenure(host, Claim(run, Lease(run.uid, 0)), 0)
    journal = Journal(tenure, LogWriter(tenure))
    program = host.definitions[run.definition].program(journal)
    journal.deliver = program.apply
    try:
        await program.load()
        if not run.acknowledged:
            journal.apply(await started_of(host.world, run))
    except (Diverged, Corrupt) as error:
        return describe(error)
    except WorldError:
        raise
    except Exception as error:
        return summarise(error)
    finally:
        await program.close()
    return None
