"""Two senders that sign their deliveries and repeat them, among requests with bad signatures.

The job stops in the server, before a delivery is stored or between that and the reply.
"""

import base64
import hmac
import json
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import httpx2
from standardwebhooks.webhooks import Webhook as StandardWebhook
from starlette.routing import Mount

from harness import step, webhook, workflow
from harness.web import hmac_sha256, standard_webhooks, webhook_app
from tests.support.processes import note
from tests.support.waiting import until
from tests.torture.features.effects import pass_point
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import noted
from tests.torture.insisting import insist
from tests.torture.proxy import HOST

SECRET = base64.b64encode(b"the secret of the test").decode()
OTHER_SECRET = base64.b64encode(b"some other secret").decode()
SENDERS = ("standard", "hmac")
EVENTS = ("paid", "shipped", "end")
DUE = [f"{sender} {event}" for sender in SENDERS for event in EVENTS]


@step(replay="safe")
async def hand_out(job: str, urls: list) -> None:
    note("urls", job=job, urls=urls)


@step(replay="safe")
async def act(job: str, position: int, event: str) -> None:
    note("acted", job=job, action=[position, event])


@workflow
async def listen(job: str) -> list:
    hooks = [await webhook(f"http://{HOST}/hooks", sender) for sender in SENDERS]
    await hand_out(job, [hook.url for hook in hooks])
    events = []
    for sender, hook in zip(SENDERS, hooks, strict=True):
        while f"{sender} end" not in events:
            events.append(f"{sender} {(await hook.wait())['event']}")
            await act(job, len(events), events[-1])
    return events


def stop_around_storing(runtime):
    deliver = runtime.deliver_webhook

    async def stop_and_deliver(sender, token, value, **options):
        await pass_point(value["job"], 0)
        await deliver(sender, token, value, **options)
        await pass_point(value["job"], 1)

    runtime.deliver_webhook = stop_and_deliver


def signed(sender, job, event, secret=SECRET, age=timedelta(0)):
    body, at = json.dumps({"job": job, "event": event}), datetime.now(UTC) - age
    headers = {"content-type": "application/json"}
    if sender == "hmac":
        headers["x-signature"] = hmac.digest(secret.encode(), body.encode(), "sha256").hex()
    else:
        headers["webhook-id"] = event
        headers["webhook-timestamp"] = str(int(at.timestamp()))
        headers["webhook-signature"] = StandardWebhook(secret).sign(event, at, body)
    return {"content": body, "headers": headers}


def badly_signed(sender, job):
    changed = {"content": signed(sender, job, "changed")["content"]}
    requests = [signed(sender, job, "wrong", OTHER_SECRET), signed(sender, job, "other") | changed]
    if sender == "standard":
        requests.append(signed(sender, job, "stale", age=timedelta(minutes=10)))
    return requests


class Webhooks(Kind):
    def definitions(self):
        return [listen]

    def routes(self, runtime):
        stop_around_storing(runtime)
        checks = {"standard": standard_webhooks(SECRET), "hmac": hmac_sha256(SECRET, "x-signature")}
        return [Mount("/hooks", webhook_app(runtime, checks))]

    async def do(self, client, job):
        run = await insist(lambda: client.runtime.start("listen", job, id=job))
        urls, *_ = await until(lambda: noted(client.effects(job), "urls", "urls"), None)
        good, bad = set(), set()
        for sender, url in zip(SENDERS, urls, strict=True):
            path = urlsplit(url).path
            for event in EVENTS:
                for _ in range(2):
                    good.add(await client.post(_status, path, **signed(sender, job, event)))
                if event == EVENTS[0]:
                    for request in badly_signed(sender, job):
                        bad.add(await client.post(_status, path, **request))
        return {"result": await insist(run.result), "good": good, "bad": bad}

    def judge(self, job, effects, outcome):
        actions = sorted(set(map(tuple, noted(effects, "acted", "action"))))
        events = [event for _, event in actions]
        genuine = [event for event in events if event in DUE]
        is_refused = outcome["bad"] == {httpx2.codes.UNAUTHORIZED} and events == genuine
        return {
            "bad signature not refused": not is_refused,
            "good signature refused": outcome["good"] != {httpx2.codes.OK},
            "deliveries lost or repeated": genuine != DUE or outcome["result"] != events,
        }


def _status(response):
    return response.status_code
