"""Each broken World fails the check for its fault. The memory and local Worlds, which they wrap, pass them all."""

import pytest

from conformance import CHECKS, Violation
from conformance.checks import model
from tests.conformance.broken import FAULTS


@pytest.mark.parametrize("fault", FAULTS)
async def test_the_kit_fails(fault, monkeypatch):
    monkeypatch.setenv("BROKEN_WORLD", fault)
    monkeypatch.setattr(model, "SHRINK_SECONDS", 0.5)
    with pytest.raises(Violation, match=r"(?si)Rule: .*expected .*got "):
        await CHECKS[FAULTS[fault][1]].run("tests.conformance.broken:create_world", {}, timeout=60)


@pytest.mark.parametrize(
    ("factory", "check"),
    [
        ("write_behind_world", "processes.acknowledged_writes_survive_sigkill"),
        ("process_cache_world", "processes.processes_share_the_queue"),
    ],
)
async def test_the_kit_fails_what_only_other_processes_show(factory, check, tmp_path):
    with pytest.raises(Violation, match="expected"):
        await CHECKS[check].run(f"tests.conformance.broken:{factory}", {"data_dir": tmp_path})
