"""The story of the documents, encrypted, in a fleet that is halfway through rotating its key."""

import base64

from harness.log.envelope import ENCRYPTED, key_name
from harness.runs.encryption import unlock_outside
from tests.simulation.stories.documents import SECRET, Documents
from tests.simulation.trace import Promise

OLD, NEW = (f"{name}:{base64.b64encode(name.encode().ljust(32)).decode()}" for name in "ab")


class Encryption(Documents):
    keys = f"{OLD},{NEW}"

    def worker_options(self):
        return {"encryption_keys": self.rng.choice([f"{OLD},{NEW}", f"{NEW},{OLD}"])}

    def begin(self):
        self.storage.unlock = lambda payload: unlock_outside(self.runtime.world, payload)
        self.storage.on_request = self._on_request
        super().begin()

    def _on_request(self, operation, args):
        """Look at each request, as a stream may be gone by the end."""
        payloads = []
        if operation in ("append", "write"):
            payloads = [payload for each in args[0] for payload in each.payloads]
        elif operation == "create":
            payloads = [each.message.payload for each in args[0] if each.message]
        elif operation == "send":
            payloads = [args[1].payload]
        for payload in payloads:
            is_locked = payload.startswith(ENCRYPTED) and SECRET.encode() not in payload
            self.require(is_locked, Promise.SECRET, f"a request to {operation} has {payload!r}")
            self.count(f"key {key_name(payload)}")
