import threading

from harness.models.pool import ModelPool


async def test_a_provider_is_loaded_off_the_event_loop(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    pool, threads = ModelPool(), []
    get = pool.get
    monkeypatch.setattr(pool, "get", lambda model: threads.append(threading.current_thread()) or get(model))
    assert await pool.load("anthropic/x") is await pool.load("anthropic/x")
    await pool.close()
    assert [thread is threading.main_thread() for thread in threads] == [False, True]
