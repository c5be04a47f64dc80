"""The conformance suite on a standalone server, on a replica set, and through motor."""

import pytest
from motor.motor_asyncio import AsyncIOMotorClient

from conformance import WorldSuite
from conformance.checks import CHECKS
from conformance.servers import running
from conformance.servers.mongodb import MongoDB

MOTOR_AREAS = (
    "runs.",
    "events.",
    "inbox.",
    "deletion.",
    "group_commit.",
    "lost_replies.",
    "lifecycle.",
    "claims.",
)


class TestStandalone(WorldSuite):
    @pytest.fixture
    def backend(self, mongodb_url):
        return "mongodb", {"url": mongodb_url}


@pytest.fixture(scope="module")
def replica_set_url():
    with running(MongoDB(replica_set=True)) as server:
        yield server.url


class TestReplicaSet(WorldSuite):
    @pytest.fixture
    def backend(self, replica_set_url):
        return "mongodb", {"url": replica_set_url}


@pytest.mark.parametrize("check", [name for name in CHECKS if name.startswith(MOTOR_AREAS)])
async def test_conforms_through_motor(check, mongodb_url):
    client = AsyncIOMotorClient(mongodb_url)
    try:
        await CHECKS[check].run("mongodb", {"client": client})
    finally:
        client.close()
