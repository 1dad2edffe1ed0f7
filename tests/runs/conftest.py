import os

import pytest

from tests.stack import Caller, Stack, bare


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    """Two replicas of every service, shared by tests that leave them running."""
    image = os.environ.get("NATS_IMAGE")
    with Stack(tmp_path_factory.mktemp("stack"), image=image, keep_alive=0.2, disconnect_grace=1).start(
        2, 2, 2
    ) as stack:
        yield stack


@pytest.fixture
async def http(stack):
    async with Caller(stack.all("delivery")[0].url) as caller:
        yield caller


@pytest.fixture
async def other(stack):
    """A caller on the second replica."""
    async with Caller(stack.all("delivery")[1].url) as caller:
        yield caller


@pytest.fixture
async def nats(stack):
    async with bare(stack.nats_url) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    """Test agents wait until this file exists."""
    return tmp_path / "gate"
