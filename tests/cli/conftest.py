from pathlib import Path

import pytest

from runbus.client import SyncClient
from tests.cli.shell import Shell
from tests.stack import Stack
from tests.stack.processes import ROOT


@pytest.fixture(scope="module")
def cli_stack(tmp_path_factory):
    app = Path(__file__).with_name("agents.py")
    settings = {"api_keys": Shell.KEY, "jwt_secret": Shell.SECRET, "PYTHONPATH": ROOT}
    with Stack(tmp_path_factory.mktemp("cli"), app=app, **settings).start() as stack:
        yield stack


@pytest.fixture
def offline(tmp_path, capsys, monkeypatch):
    """The command line, in an empty directory."""
    shell = Shell(tmp_path, capsys, monkeypatch)
    yield shell
    shell.close()


@pytest.fixture
def runbus(offline, cli_stack, monkeypatch):
    monkeypatch.setenv("RUNBUS_NATS_URL", cli_stack.nats_url)
    return offline


@pytest.fixture
def backend(cli_stack):
    with SyncClient(cli_stack.nats_url) as client:
        yield client
