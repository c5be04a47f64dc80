"""The reconnect loop that the database backends share."""

import asyncio
import logging

from backends.listener import Listener
from tests.support.waiting import until
from world import DUE, Hints, Unavailable


class Flaky(Listener):
    """Fails to connect a number of times, and then stays connected."""

    def __init__(self, hints, failures):
        super().__init__("Flaky", hints)
        self.failures = failures

    async def _listen(self):
        if self.failures:
            self.failures -= 1
            raise OSError("secret")
        self._on_connected()
        await asyncio.Event().wait()

    def _translate(self, error):
        return Unavailable("It is down.")


async def test_it_warns_once_and_wakes_every_waiter_when_it_gets_through(caplog):
    caplog.set_level(logging.DEBUG, "durable_world")
    hints, heard = Hints(), []
    listener = Flaky(hints, failures=2)
    with hints.listen(DUE, lambda: heard.append(listener.failures)):
        listener.start()
        assert isinstance(await listener.first_attempt(), Unavailable)
        await until(lambda: heard)
        await listener.close()
    assert heard == [0]
    assert [record.levelname for record in caplog.records] == ["WARNING", "DEBUG"]
    assert "secret" not in caplog.text
