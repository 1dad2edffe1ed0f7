import uuid
from pathlib import Path

import pytest

from tests.assistant.scripts import obedient
from tests.models.fake_provider import FakeProvider
from tests.stack import Caller, Stack
from tests.workers.keys import API_KEY, JWT_SECRET, WORKER_KEY


@pytest.fixture(scope="module")
def model():
    with FakeProvider() as provider:
        provider.script(obedient)
        yield provider


@pytest.fixture(scope="module")
def stack(tmp_path_factory, model):
    settings = {"api_keys": API_KEY, "worker_keys": WORKER_KEY, "jwt_secret": JWT_SECRET}
    app = Path(__file__).with_name("app.py")
    with Stack(tmp_path_factory.mktemp("workers"), app, **settings, **model.environment()).start() as started:
        yield started


@pytest.fixture
def owner():
    return f"user {uuid.uuid4().hex}"


@pytest.fixture
async def caller(stack, owner):
    async with Caller(stack.url, API_KEY, owner) as backend:
        yield backend
