import os

import pytest

from runbus.models.endpoint import PROVIDERS
from tests.models.fake_provider import FakeProvider


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    """Every provider's address is this fake's, whatever the environment held."""
    for name in list(os.environ):
        if name.startswith(("RUNBUS_", "OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    with FakeProvider() as fake:
        urls = {known.url_variable: fake.url for known in PROVIDERS.values()}
        for name, value in (urls | fake.environment() | {"RUNBUS_MODEL_RETRY_DELAY": "0"}).items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def spare():
    with FakeProvider() as fake:
        yield fake


@pytest.fixture(params=["openai:m", "anthropic:m"])
def name(request):
    return request.param
