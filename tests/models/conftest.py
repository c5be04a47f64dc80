import pytest

from harness.models.pool import ModelPool
from tests.support.model_server import PROVIDERS, ModelServer


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """For every test, so that none can reach a real provider or find a real key."""
    with ModelServer() as server:
        server.install(monkeypatch, tmp_path)
        yield server


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
async def models(server):
    pool = ModelPool()
    yield pool
    await pool.close()


@pytest.fixture
def model(models, provider):
    return models.get(f"{provider}/m")
