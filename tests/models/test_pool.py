import threading

from harness.models.pool import ModelPool


async def test_a_provider_is_loaded_off_the_event_loop(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    pool, threads = ModelPool(), []
    get = pool.get
    monkeypatch.setattr(
        pool, "get", lambda model: threads.append(threading.current_thread()) or get(model)
    )
    assert await pool.load("anthropic/x") is await pool.load("anthropic/x")
    await pool.close()
    assert [thread is threading.main_thread() for thread in threads] == [False, True]


async def test_a_relayed_request_whose_thinking_is_refused_goes_again_without_it(models, server):
    server.script("Fine.")
    reply = [
        {"type": "thinking", "thinking": "Hm.", "signature": "stale"},
        {"type": "text", "text": "Hi."},
    ]
    messages = [
        {"role": role, "content": content}
        for role, content in (("user", "a"), ("assistant", reply), ("user", "b"))
    ]
    body, events = {"messages": messages, "max_tokens": 10, "stream": True}, []
    response = await models.get("anthropic/m").relay(body, {}, lambda text: None, events)
    assert (response.parts[0].text, len(server.refusals), events[0]["type"]) == (
        "Fine.",
        1,
        "message_start",
    )
