"""A virtual workspace, and two sub-tasks that edit separate lines of one file."""

from harness import Agent, subtask, virtual
from harness.testing import ScriptedModel, call
from tests.torture.features.effects import pass_point
from tests.torture.features.kind import Kind

MIDDLE = "".join(f"{number}\n" for number in range(8))


async def edit_files(request):
    asked = max(index for index, each in enumerate(request.messages) if each.role == "user")
    job, _, end = request.messages[asked].text.partition(" ")
    lines = [
        call("write", path="shared.txt", content=f"top\n{MIDDLE}bottom\n"),
        call("subtask", tasks=[f"{job} top", f"{job} bottom"]),
    ]
    if end:
        lines = [
            call("bash", command=f"echo {job} >> {end}.txt"),
            call("edit", path="shared.txt", old=end, new=end.upper()),
        ]
    done = sum(each.role == "assistant" for each in request.messages[asked:])
    if done < len(lines):
        return lines[done]
    await pass_point(job, int(bool(end)))
    return "Done."


editor = Agent("editor", model=ScriptedModel(then=edit_files), tools=[subtask], workspace=virtual())


class Workspace(Kind):
    def definitions(self):
        return [editor]

    async def do(self, client, job):
        await client.ask("editor", job)
        return {"result": await client.files(job)}

    def judge(self, job, effects, outcome):
        due = {"shared.txt": f"TOP\n{MIDDLE}BOTTOM\n"}
        due |= {"top.txt": f"{job}\n", "bottom.txt": f"{job}\n"}
        return {"edits lost or repeated": outcome["result"] != due}
