from itertools import pairwise

from backends import open_world
from harness import Runtime, current_call, step, wait_for_signal, workflow
from tests.support.waiting import reaches
from tests.support.worlds import DURABLE, variables_for


async def test_a_parked_run_goes_through_all_five_and_an_archive_with_no_step_repeated(
    cli, request, monkeypatch
):
    effects = []

    @step
    async def effect(name):
        effects.append(name)
        return current_call().context

    @workflow
    async def main():
        return [await effect("before"), await wait_for_signal("go"), await effect("after")]

    def world_of(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return open_world()

    stops = [variables_for(backend, request) for backend in DURABLE]
    async with Runtime(main, world=world_of(stops[0])) as runtime:
        await reaches(await runtime.start(main, id="r", context="tenant"), "waiting")
    for source, target in pairwise(stops):
        (cli.folder / "target.env").write_text(
            "".join(f"{name}='{value}'\n" for name, value in target.items())
        )
        out, err = cli("copy", "--to-env-file", "target.env", **source)
        assert ("Moved and verified 1 run from" in out, "delivering: 1 of 1" in err) == (True, True)
    cli("export", "runs.jsonl", **stops[-1])
    cli("import", "runs.jsonl", **stops[0])
    async with Runtime(main, world=world_of(stops[0])) as runtime:
        run = await runtime.run("r")
        await run.signal("go", 7)
        assert await run.result(30) == ["tenant", 7, "tenant"]
    assert effects == ["before", "after"]
    for variables in stops[1:]:
        async with world_of(variables) as world:
            assert (await world.runs.get("r")).definition == "moved:workflow:main"


def test_bad_moves_say_what_to_do(cli):
    (cli.folder / "notes.txt").write_text("mine")
    assert "Both sides are" in cli("copy", status=1)[1]
    assert "would be lost" in cli("copy", "--to", "memory", status=1)[1]
    assert "no run 'x'" in cli("copy", "x", "--to-namespace", "b", status=1)[1]
    (cli.folder / "to.env").write_text("WORKFLOW_TARGET_WORLD=local")
    assert (
        "has a namespace"
        in cli("copy", "--to-env-file", "to.env", status=1, WORKFLOW_NAMESPACE="q")[1]
    )
    assert "No such file" in cli("import", "missing.jsonl", status=1)[1]
    assert "not an archive" in cli("export", "notes.txt", status=1)[1]
    assert (cli.folder / "notes.txt").read_text() == "mine"


def test_the_doctor_reports_what_weakens_durability(cli):
    assert "no setting found" in cli("doctor")[0]
    assert "keeps nothing" in cli("doctor", status=3, WORKFLOW_TARGET_WORLD="memory")[0]
