import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jwt
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.chatting import Chat
from tests.models.fake_provider import FakeProvider
from tests.stack import Stack
from tests.stack.processes import ROOT

SECRET, API_KEY = "signs-the-tokens-of-these-tests-only", "the-backend-key-of-these-tests"
APP = Path(__file__).with_name("agents.py")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class _Site(BaseHTTPRequestHandler):
    """Another origin than delivery's, whose every page is whatever a test last put there."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(self.server.html.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Site) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def provider():
    with FakeProvider() as fake:
        yield fake


@pytest.fixture(scope="session")
def stack(tmp_path_factory, site, provider):
    access = {"jwt_secret": SECRET, "api_keys": API_KEY, "guests": "true", "secret_key": "seals-the-keys-" * 3}
    settings = access | provider.environment() | {"allowed_origins": site.url, "model_retry_delay": 0}
    settings["disconnect_grace"] = 120  # a reload on a busy machine
    with Stack(tmp_path_factory.mktemp("stack"), APP, PYTHONPATH=ROOT, **settings).start() as stack:
        stack.api_key = API_KEY
        stack.token = lambda who, seconds=3600: jwt.encode({"sub": who, "exp": int(time.time()) + seconds}, SECRET)
        yield stack


@pytest.fixture(scope="module")  # not wider: Playwright's event loop would be in the way of async tests
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Run scripts/get-browser, or name a Chromium in CHROMIUM."
    expect.set_options(timeout=45_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(45_000)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture
def chat(page, site, stack):
    return Chat(page, site, stack)


@pytest.fixture
def gate(tmp_path):
    """An agent that is given this path waits until it exists."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
