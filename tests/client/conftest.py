import pytest

from runbus.client import Client
from tests.stack import Stack

KEY = "a-backend-key-for-the-tests"
SECRET = "a-signing-secret-that-is-long-enough-for-hs256"


@pytest.fixture(scope="module")
def client_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("client"), api_keys=KEY, jwt_secret=SECRET).start() as stack:
        yield stack


@pytest.fixture(params=["nats", "http"])
def address(request, client_stack):
    """The arguments of a client, for each transport."""
    return {"url": client_stack.nats_url} if request.param == "nats" else {"url": client_stack.url, "token": KEY}


@pytest.fixture
async def client(address):
    async with Client(**address) as opened:
        yield opened
