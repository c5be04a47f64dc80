"""Drive `examples/helpdesk.py` over HTTP, as its tenants and its operator would."""

import asyncio
import importlib.util
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2
import pytest
import uvicorn

from harness import Runtime
from tests.support.processes import ROOT
from tests.support.stored import bytes_under
from tests.support.waiting import until

# A scripted call uses a token for each message that it is sent, and one for its reply.
FIRST_CALL_USD = 18e-6
SECOND_CALL_USD = 24e-6


class BackOffice:
    """Records the example's effects, and holds those of the tenants in `held`."""

    def __init__(self):
        self.requests = []
        self.held = set()

    async def __call__(self, tenant, request):
        self.requests.append((tenant, request))
        await until(lambda: tenant not in self.held)
        return f"{request}: done"

    def of(self, tenant):
        return [request for each, request in self.requests if each == tenant]


class Caller:
    """Makes requests with one API key."""

    def __init__(self, http, key):
        self._http, self._key = http, key

    async def request(self, method, path, body=None, **query):
        query = {name: value for name, value in query.items() if value is not None}
        headers = {"X-API-Key": self._key}
        return await self._http.request(method, path, json=body, params=query, headers=headers)

    async def __call__(self, method, path, body=None, **query):
        response = await self.request(method, path, body, **query)
        assert response.is_success, response.text
        return response.json() if response.content else None

    async def status(self, method, path, body=None, **query):
        return (await self.request(method, path, body, **query)).status_code

    async def say(self, text, **options):
        """Send a message in a new conversation. Return its id and the path of the reply."""
        id = (await self("POST", "/conversations", options))["id"]
        turn = await self("POST", f"/conversations/{id}/turns", {"text": text})
        return id, f"/conversations/{id}/turns/{turn['id']}"

    async def ask(self, text):
        _, reply = await self.say(text)
        return await self("GET", reply)

    async def start_import(self, source, **options):
        return (await self("POST", f"/imports/{source}", options))["id"]

    async def pages(self, path, limit, **query):
        pages = [await self("GET", path, limit=limit, **query)]
        while pages[-1]["cursor"]:
            cursor = pages[-1]["cursor"]
            pages.append(await self("GET", path, limit=limit, cursor=cursor, **query))
        return [page["items"] for page in pages if page["items"]]

    async def approvals(self, count):
        async def listed():
            items = (await self("GET", "/approvals"))["items"]
            return len(items) == count and items

        return await until(listed)

    async def limited(self, id):
        """Return the run's wait, once it waits for a limit."""

        async def wait():
            waits = (await self("GET", f"/runs/{id}"))["waits"]
            return next((each for each in waits if each["limit"]), None)

        return await until(wait)

    async def completes(self, id):
        async def is_completed():
            return (await self("GET", f"/runs/{id}"))["status"] == "completed"

        await until(is_completed)


@asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or task.done())
            async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as http:
                yield http
        finally:
            server.should_exit = True
            await task


@pytest.fixture
def office():
    return BackOffice()


@pytest.fixture
async def helpdesk(office, tmp_path, monkeypatch):
    """Starts the example on the local backend, and returns acme, globex and the operator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKFLOW_TARGET_WORLD", "local")
    for name in ("MODEL", "OPERATOR_KEY"):
        monkeypatch.delenv(name, raising=False)

    async def start(slots=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        spec = importlib.util.spec_from_file_location("helpdesk", ROOT / "examples/helpdesk.py")
        example = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "helpdesk", example)
        spec.loader.exec_module(example)
        example.call_back_office = office
        if slots:
            example.runtime = Runtime(example.import_tickets, concurrency=slots)
        http = await stack.enter_async_context(serving(example.app))
        return [Caller(http, f"{name}-key") for name in ("acme", "globex", "operator")]

    async with AsyncExitStack() as stack:
        yield start
        office.held.clear()


async def test_a_tenant_reaches_only_its_own_runs(helpdesk, office):
    acme, globex, operator = await helpdesk()
    id, reply = await acme.say("refund 7", tenant="globex", labels={"tenant": "globex"})
    [request] = await acme.approvals(1)
    review = f"/conversations/{id}/approvals/{request['call']}"

    missing = await globex.request("GET", "/runs/missing")
    for attempt in [
        ("GET", f"/runs/{id}"),
        ("GET", reply),
        ("POST", f"/conversations/{id}/turns", {"text": "Hello"}),
        ("POST", review, {"approve": True}),
    ]:
        response = await globex.request(*attempt)
        assert (response.status_code, response.text) == (404, missing.text)
    assert await globex.pages("/conversations", 10) == await globex.pages("/approvals", 10) == []
    assert (await globex("GET", "/usage"))["tokens"] == 0
    assert await operator.status("GET", "/conversations") == 401
    assert await globex.status("GET", "/operator/queues") == 401
    assert await globex.status("DELETE", "/operator/tenants/acme") == 401
    assert await acme.status("GET", "/conversations", cursor="nonsense") == 400

    await acme("POST", review, {"approve": True})
    assert (await acme("GET", reply))["text"] == "refund 7: done"
    assert office.requests == [("acme", "refund 7")]


async def test_a_busy_tenant_waits_for_its_own_limits(helpdesk, office):
    acme, globex, _ = await helpdesk()
    office.held.add("acme")
    _, first = await acme.say("order 1")
    await until(lambda: office.of("acme"))
    second, later = await acme.say("order 2")
    assert "look_up_order" in str(await acme.limited(second))

    assert (await globex.ask("order 3"))["text"] == "look up 3: done"
    assert office.of("acme") == ["look up 1"]
    office.held.clear()
    assert (await acme("GET", first))["text"] == "look up 1: done"
    assert (await acme("GET", later))["text"] == "look up 2: done"


async def test_a_tenant_has_three_turns_at_once_and_urgent_ones_go_first(helpdesk, office):
    acme, globex, _ = await helpdesk()
    office.held.add("acme")
    for order in range(3):
        await acme.say(f"refund {order}")
    for request in await acme.approvals(3):
        path = f"/conversations/{request['conversation']}/approvals/{request['call']}"
        await acme("POST", path, {"approve": True})
    await until(lambda: len(office.of("acme")) == 3)

    usual, reply = await acme.say("Hello")
    assert (await acme.limited(usual))["ahead"] == 0
    urgent, _ = await acme.say("Help!", urgent=True)
    assert (await acme.limited(urgent))["ahead"] == 0
    assert (await acme.limited(usual))["ahead"] == 1
    assert (await globex.ask("Hello"))["text"] == "How can I help?"
    office.held.clear()
    assert (await acme("GET", reply))["text"] == "How can I help?"


async def test_imports_are_limited_single_and_ordered_by_priority(helpdesk, office):
    acme, globex, operator = await helpdesk()
    office.held.add("acme")
    mail = await acme.start_import("mail")
    await until(lambda: office.of("acme"))
    assert await acme.start_import("mail") == mail
    chat = await acme.start_import("chat")
    await acme.limited(chat)
    await acme.limited(await acme.start_import("phone", urgent=True))
    await globex.completes(await globex.start_import("mail"))

    report = await operator("GET", "/operator/queues")
    [queue] = report["queues"]
    assert (queue["name"], queue["labels"]) == ("import_tickets", {"tenant": "acme"})
    assert (queue["depth"], report["backlog"]) == (2, 0)

    office.held.clear()
    await acme.completes(chat)
    assert office.of("acme") == ["import mail", "import phone", "import chat"]
    assert await acme.start_import("mail") != mail


async def test_the_backlog_counts_what_more_workers_would_start(helpdesk, office):
    acme, globex, operator = await helpdesk(slots=1)
    office.held.add("acme")
    await acme.start_import("mail")
    await until(lambda: office.of("acme"))
    waiting = await globex.start_import("mail")

    async def has_backlog():
        return (await operator("GET", "/operator/queues"))["backlog"] == 1

    await until(has_backlog, timeout=10)
    office.held.clear()
    await globex.completes(waiting)


async def test_a_burst_of_edits_is_indexed_once_for_each_tenant(helpdesk, office):
    acme, globex, _ = await helpdesk()
    runs = [await acme("PUT", "/articles/faq", {"text": text}) for text in ("v1", "v2", "v3")]
    other = await globex("PUT", "/articles/faq", {"text": "theirs"})
    assert runs[0] == runs[1] == runs[2] != other
    await acme.completes(runs[0]["id"])
    await globex.completes(other["id"])
    assert sorted(office.requests) == [
        ("acme", "index faq as v3"),
        ("globex", "index faq as theirs"),
    ]


@pytest.mark.parametrize("variable", ["REQUESTS_A_MINUTE", "TOKENS_A_MINUTE"])
async def test_all_tenants_share_the_limit_of_the_provider(helpdesk, variable):
    acme, globex, _ = await helpdesk(**{variable: 1})
    await acme.ask("Hello")
    id, _ = await globex.say("Hello")
    assert "provider" in (await globex.limited(id))["limit"]


async def test_a_tenant_sees_its_costs_and_stops_at_its_budget(helpdesk):
    acme, globex, _ = await helpdesk(USD_A_DAY=50e-6)
    with_tool = FIRST_CALL_USD + SECOND_CALL_USD
    assert float((await acme.ask("order 7"))["usd"]) == pytest.approx(with_tool)
    assert float((await acme.ask("Hello"))["usd"]) == pytest.approx(FIRST_CALL_USD)
    _, reply = await acme.say("Hello")
    assert await acme.status("GET", reply) == 402
    await globex.ask("Hello")
    assert float((await acme("GET", "/usage"))["usd"]) == pytest.approx(with_tool + FIRST_CALL_USD)
    assert float((await globex("GET", "/usage"))["usd"]) == pytest.approx(FIRST_CALL_USD)


async def test_lists_come_in_pages_without_subtasks(helpdesk, office):
    acme, _, _ = await helpdesk()
    ids = [(await acme.say(f"refund {order}"))[0] for order in (1, 2)]
    owner, reply = await acme.say("each order 3, refund 4")
    requests = await acme.approvals(3)

    conversations = await acme.pages("/conversations", 2)
    assert [[each["id"] for each in page] for page in conversations] == [[owner, ids[1]], [ids[0]]]
    assert await acme.pages("/approvals", 2) == [requests[:2], requests[2:]]
    assert await acme.pages("/approvals", 1, subtasks=False) == [requests[:1], requests[1:2]]

    [request] = [each for each in requests if each["arguments"] == {"order": "4"}]
    path = f"/conversations/{request['conversation']}/approvals/{request['call']}"
    await acme("POST", path, {"approve": True})
    assert "refund 4: done" in (await acme("GET", reply))["text"]


async def test_erasing_a_tenant_leaves_nothing_of_it_and_all_of_the_others(helpdesk, tmp_path):
    def stored():
        return bytes_under(tmp_path)

    acme, globex, operator = await helpdesk()
    await acme.ask("each note ada Likes marzipan")
    await globex.ask("note ada Likes liquorice")
    await acme.completes(await acme.start_import("marzipan"))
    await acme.say("refund marzipan")
    await acme.approvals(1)
    assert await acme("GET", "/customers/ada/notes") == ["Likes marzipan"]
    assert b"marzipan" in stored()

    erased = await operator("DELETE", "/operator/tenants/acme")
    assert erased["runs"] == {"agent": 3, "entity": 1, "workflow": 1}
    assert await acme.status("GET", "/conversations") == 401
    assert b"marzipan" not in stored()
    assert b"acme" not in stored()
    assert await globex("GET", "/customers/ada/notes") == ["Likes liquorice"]
    assert (await globex.ask("Hello"))["text"] == "How can I help?"
