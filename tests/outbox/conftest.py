import json
import random
from pathlib import Path

import pytest

from tests.assistant.scripts import obedient
from tests.models.fake_provider import FakeProvider
from tests.outbox.receiver import SECRET, Receiver
from tests.outbox.sending import API_KEY, APP_SECRET, NUMBER_ID, OLD_SECRET, TOKEN, WORKER_KEY
from tests.stack import Caller, Stack, free_port


@pytest.fixture(scope="package")
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture(scope="package")
def stack(tmp_path_factory, receiver):
    whatsapp = {
        "type": "whatsapp",
        "api_url": f"{receiver.url}/v1",
        "phone_number_id": NUMBER_ID,
        "access_token": "${META_TOKEN}",
        "app_secret": APP_SECRET,
        "verify_token": "let-me-in",
    }
    channels = {
        "hook": receiver.channel("hook", secret=[SECRET, OLD_SECRET]),
        "hasty": receiver.channel("hasty", timeout=0.3),
        "throttled": receiver.channel("throttled"),
        "outage": receiver.channel("outage"),
        "closed": receiver.channel(url=f"http://127.0.0.1:{free_port()}/"),
        "sms": {"type": "worker", "agent": "echo"},
        "mute": {"type": "worker"},
        "terminal": {"type": "worker", "agent": "echo"},
        "wa": whatsapp | {"agent": "echo"},
        "shop": whatsapp | {"agent": "shop"},
        "orphan": whatsapp | {"agent": "nobody"},
    }
    settings = {"channels": json.dumps(channels), "send_first_wait": 0.05, "send_longest_wait": 0.4}
    keys = {"api_keys": API_KEY, "worker_keys": WORKER_KEY, "META_TOKEN": TOKEN}
    with FakeProvider() as model:
        model.script(obedient)
        directory, app = tmp_path_factory.mktemp("outbox"), Path(__file__).with_name("app.py")
        with Stack(directory, app, **settings, **keys, **model.environment()).start(deliveries=2) as started:
            yield started


@pytest.fixture
async def http(stack):
    async with Caller(stack.url, API_KEY) as backend:
        yield backend


@pytest.fixture
def to():
    return f"+1555{random.SystemRandom().randrange(10**10):010}"
