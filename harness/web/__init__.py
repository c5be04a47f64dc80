"""HTTP: the chat routes, the trace viewer and a health check, as ASGI apps."""

from importlib.util import find_spec

from world import Invalid

if find_spec("starlette") is None or find_spec("uvicorn") is None:
    raise Invalid("This needs the web extra: pip install 'durable-world[web]'")

from harness.web.access import Access, Grant
from harness.web.chat import chat_app
from harness.web.health import health_app

__all__ = ["Access", "Grant", "chat_app", "health_app"]
