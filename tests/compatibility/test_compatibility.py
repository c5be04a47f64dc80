"""What an earlier commit stored still opens, and what it offered is still there."""

import tarfile
from pathlib import Path

import pytest

from backends import open_world
from harness.transfer import IntoWorld, Report, import_runs
from tests.compatibility import dumps, scenario, since_0_2, surface

FIXTURES = sorted(Path(__file__).parent.glob("data/*/*.tar.xz"))


def test_every_set_has_every_backend():
    names = {(path.parent.name, path.name.partition(".")[0]) for path in FIXTURES}
    assert len(names) == 6 * len({name for name, _ in names}) > 0


@pytest.mark.parametrize(
    "fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}"
)
async def test_stored_runs_open_and_finish(fixture, tmp_path, request):
    with tarfile.open(fixture) as packed:
        packed.extractall(tmp_path, filter="data")
    backend = fixture.name.partition(".")[0].replace("archive", "memory")
    url = (
        request.getfixturevalue(f"{backend}_url")
        if backend in ("postgres", "mongodb", "redis")
        else None
    )
    dumps.restore(backend, tmp_path, url)
    async with open_world(backend, **dumps.variables(backend, tmp_path, url)) as world:
        if backend == "memory":
            await import_runs(tmp_path / "runs.jsonl", IntoWorld(world), Report())
        try:
            if fixture.parent.name != "0.1.0":
                await since_0_2.finish(world, has_ledger=backend != "memory")
            await scenario.finish(world)
        finally:
            await world.destroy()
            dumps.clear(backend, url)


def test_the_public_surface_is_as_pinned():
    pinned, now = set(surface.PINNED.read_text().splitlines()), set(surface.describe())
    assert pinned - now == set(), "Programs depend on these."
    assert now - pinned == set(), (
        "If none makes an old name need more, pin them: python -m tests.compatibility"
    )
