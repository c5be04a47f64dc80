from conformance.servers import npm
from harness.adapters.pi import _Conversation, pi
from tests.adapters.suite import ProgramSuite
from tests.adapters.wire_checks import WireChecks
from tests.support.model_server import Call


def make(name, **options):
    modules = npm.install("pi", "@earendil-works/pi-coding-agent@1.10.0")
    return pi(name, **{"model": TestPi.model, "program": modules / ".bin/pi", "node": npm.node(), **options})


class TestPi(ProgramSuite, WireChecks):
    conversation = _Conversation
    model = "anthropic/m"
    shell_tool = "bash"

    def shell(self, command):
        return Call("bash", {"command": command})

    def read(self, path):
        return Call("read", {"path": path})
