"""Blocking views that use a `SyncClient` in the server's threads, and wait for the result."""

from starlette.responses import JSONResponse
from starlette.routing import Route

from harness import SyncClient
from tests.torture.features.client import as_json
from tests.torture.features.kind import Kind
from tests.torture.features.shop import cashier, order
from tests.torture.features.verdict import judge_call, judge_chat

blocking = SyncClient(order, cashier, poll=0.2)


def start(request):
    job = request.path_params["job"]
    run = blocking.start(order, job, id=job)
    return JSONResponse({"result": run.result(), "resumed": blocking.run(run.id).result()})


def send(request):
    job = request.path_params["job"]
    turn = blocking.session(cashier, id=job).send(job, key=job)
    text = ""
    for chunk in turn.stream():
        if chunk.type == "rewind":
            text = ""
        elif chunk.type == "text":
            text += chunk.text
    return JSONResponse({"result": text, "resumed": turn.result().text})


class SyncStart(Kind):
    def definitions(self):
        return [order]

    def routes(self, runtime):
        return [Route("/sync/start/{job}", start, methods=["POST"])]

    async def do(self, client, job):
        return await client.post(as_json, f"/sync/start/{job}")

    def judge(self, job, effects, outcome):
        return judge_call(effects, outcome)


class SyncSend(Kind):
    def definitions(self):
        return [cashier]

    def routes(self, runtime):
        return [Route("/sync/send/{job}", send, methods=["POST"])]

    async def do(self, client, job):
        return await client.post(as_json, f"/sync/send/{job}")

    def judge(self, job, effects, outcome):
        return judge_chat(effects, outcome)
