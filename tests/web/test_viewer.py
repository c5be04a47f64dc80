import asyncio
import os
import shutil

import httpx2
import pytest
from playwright.async_api import async_playwright, expect

from backends import open_world
from harness import Runtime, step, workflow
from tests.support.agents import failure
from tests.web.app import MARKUP

expect.set_options(timeout=60_000)


@pytest.fixture
async def page(tmp_path):
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "The page's tests need chromium on PATH."
        )
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert errors == []


def viewer(cli, *options, **variables):
    return cli.start("ui", "--port", 0, *options, **variables).stdout.readline().strip()


def world_of(cli):
    return open_world("local", data_dir=cli.folder / ".workflow-data")


async def test_sending_a_kill_in_mid_stream_an_approval_and_a_fork(cli, page):
    async with Runtime(world=world_of(cli), worker=False) as client:
        await client.session("ops", id="a/b #1")
    worker, asked = cli.start("worker", "tests.web.app"), []
    page.on("request", lambda request: asked.append(request.url))
    entrance = viewer(cli)
    url = entrance.partition("?")[0]
    await page.goto(entrance)
    await page.get_by_label("Search by id").fill("b #")
    await page.get_by_role("link", name="a/b #1").click()
    await page.get_by_label("Message").fill("Fix d-42")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".live")).to_have_text("Let me think")
    worker.kill()
    cli.start("worker", "tests.web.app")

    await expect(page.locator(".attention")).to_contain_text("needs a person")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".said.assistant")).to_have_text(
        ["Checking.", f"All done {MARKUP} now."]
    )
    await expect(page.locator(".note.crash")).to_contain_text("took over")
    await page.locator("summary", has_text="bash").click()
    await expect(page.locator(".diff .added").last).to_have_text("+failing")
    await page.get_by_role("button", name="Fork from here").click()
    await expect(page.locator(".tree")).to_contain_text("forked at")
    assert (await page.title(), [each for each in asked if not each.startswith(url)]) == (
        "durable-world",
        [],
    )


async def test_a_run_of_ten_thousand_events_opens_with_its_last_few(cli, page):
    @step
    async def work(number):
        return number

    @workflow
    async def long():
        await asyncio.gather(*map(work, range(5000)))
        raise ValueError("the end")

    async with Runtime(long, world=world_of(cli)) as runtime:
        await failure(run := await runtime.start(long, id="long"))
        assert (await run.info()).last_seq > 10_000
    await page.goto(f"{viewer(cli)}#long")
    await expect(page.locator(".said.bad")).to_have_text("ValueError: the end")
    shown = await page.locator(".lane").count()
    await page.get_by_role("button", name="Load earlier").click()
    await expect(page.locator(".lane")).to_have_count(shown + 300)
    assert shown <= 300
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator("main > header .badge")).to_have_text("pending")


@pytest.mark.parametrize("options", [(), ("--allow-host", "viewer.example")])
def test_host_origin_and_token(cli, options):
    entrance = viewer(cli, *options)
    url = entrance.partition("?")[0]
    with httpx2.Client(trust_env=False) as http:
        for path in ("", "api/runs", "?token=no", "?token="):
            assert http.get(url + path).status_code == 401
        assert http.post(f"{url}api/chat/approve", json={}).status_code == 401
        assert http.get(f"{url}health").status_code == 200

        assert http.get(entrance).status_code == 303
        # Opening another server's link must not log the browser out of this one.
        assert http.get(viewer(cli)).status_code == 303
        assert http.get(f"{url}api/runs").status_code == 200
        assert "default-src 'self'" in http.get(url).headers["content-security-policy"]
        for headers in (
            {"host": "evil.example"},
            {"origin": "http://evil.example"},
            {"origin": "null"},
        ):
            assert http.get(f"{url}api/runs", headers=headers).status_code == 403
    assert "Choose another" in cli("ui", "--port", url.rstrip("/").rpartition(":")[2], status=1)[1]


def test_a_worker_serves_its_health(cli):
    worker = cli.start("worker", "tests.web.app", "--health", 0)
    url = next(line for line in worker.stderr if line.startswith("Health at")).split()[-1]
    assert httpx2.get(url, trust_env=False).json() == {"status": "ok"}
