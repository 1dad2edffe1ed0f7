"""A user's model key reaches the provider, and a search of all that the services leave behind does not find it."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models.fake_provider import FakeProvider, Say, failure
from tests.stack import Caller, Stack, eventually, request_body
from tests.stack.processes import ROOT
from tests.stack.talking import text_of

# Neither has a key's usual shape, so no pattern can be what hides it.
GOOD_KEY, BAD_KEY = "plum-walrus-7419-teapot", "damp-lantern-5283-otter"
BACKEND_KEY = "backend-key-0123456789-0123456789-0123456789"
PROMPT, ANSWER = "Where is my marmalade?", "In the pantry."


@pytest.fixture
def collector():
    """An OTLP receiver. Protobuf holds text as it is, so `received` can be searched."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def forms_of(key):
    """The key as it is, in hex, and in base64 at each of the three offsets."""
    data = key.encode()
    return [data, data.hex().encode(), *(base64.b64encode(data[skip:])[:-4] for skip in range(3))]


def answer(request):
    return Say(ANSWER) if request.key == GOOD_KEY else failure(401, f"We do not know {request.key} here.")


async def test_a_users_key_is_used_and_kept_nowhere(tmp_path, collector):
    settings = {
        "api_keys": BACKEND_KEY,
        "secret_key": "sealing-secret-0123456789-0123456789",
        "user_keys": "required",
        "log_level": "debug",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
    }
    with (
        FakeProvider() as provider,
        Stack(tmp_path, ROOT / "examples/model_agent.py", **settings, **provider.environment()).start() as stack,
    ):
        provider.script(answer)
        async with Caller(stack.url, BACKEND_KEY, "ana") as caller:
            good, refused, keyless = [
                await caller.run("support", request_body(PROMPT), headers={"Runbus-Model-Key": key} if key else {})
                for key in (GOOD_KEY, BAD_KEY, None)
            ]

            async def all_calls():
                calls = (await caller.get("/telemetry/turn-calls")).json()["calls"]
                return calls if len(calls) >= len(provider.requests) else None

            calls = await eventually(all_calls)
        metrics = "".join(service.ops("/metrics")[1] for service in stack.services)
        for process in (*reversed(stack.services), stack.broker):
            process.stop()  # which flushes spans and files

    assert text_of(good) == ANSWER
    assert [(each["inputTokens"], each["outputTokens"]) for each in good[-1]["usage"]] == [(22, 14)]
    for events, code in ((refused, "LLM_AUTH"), (keyless, "LLM_KEY_REQUIRED")):
        assert (events[-1]["code"], events[-1]["metadata"]["runbus"]["action"]) == (code, "open_settings")
    assert {request.key for request in provider.requests} == {GOOD_KEY, BAD_KEY}

    outcomes = [(call["runId"], call["purpose"], call["outcome"]) for call in calls]
    assert outcomes[:3] == [
        (good[0]["runId"], "routing", "OK"),
        (good[0]["runId"], "answer", "OK"),
        (refused[0]["runId"], "routing", "LLM_AUTH"),
    ]
    assert (calls[0]["inputTokens"], calls[0]["outputTokens"]) == (11, 7)

    # Each place comes with something that must be in it, which shows that the search can see there.
    files = b"".join(path.read_bytes() for path in stack.broker.store.rglob("*") if path.is_file())
    logs = "".join(process.output() for process in (*stack.services, stack.broker))
    places = {
        "the broker's files": (files, PROMPT),
        "events": (json.dumps([good, refused]).encode(), "pantry"),
        "logs": (logs.encode(), "We do not know"),
        "metrics": (metrics.encode(), 'outcome="LLM_AUTH"'),
        "spans": (b"".join(collector.received), "chat gpt-4.1-mini"),
        "call records": (json.dumps(calls).encode(), "gpt-4.1-mini"),
    }
    for place, (content, expected) in places.items():
        assert expected.encode() in content, place
        assert not [form for key in (GOOD_KEY, BAD_KEY) for form in forms_of(key) if form in content], place
    for place in ("logs", "metrics", "spans", "call records"):
        assert not [word for word in (b"marmalade", b"pantry") if word in places[place][0]], place
