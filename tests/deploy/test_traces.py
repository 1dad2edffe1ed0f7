"""One trace, from a caller through all three services to an agent's steps, as an OTLP receiver gets it."""

import json
import secrets
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import nats
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.models.fake_provider import FakeProvider
from tests.stack import Caller, Stack, eventually, request_body
from tests.stack.processes import ROOT

CALLERS_SPAN = "00f067aa0ba902b7"


class Span(NamedTuple):
    trace: str
    id: str
    parent: str
    service: str
    name: str
    attributes: dict


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received += body
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = attributes_of(batch.resource)["service.name"]
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                self.server.spans.append(Span(*ids, service, span.name, attributes_of(span)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes_of(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans, server.received = [], bytearray()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def stack(receiver, tmp_path_factory):
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}", "OTEL_BSP_SCHEDULE_DELAY": 50}
    directory, app = tmp_path_factory.mktemp("traces"), ROOT / "tests/deploy/agents.py"
    with (
        FakeProvider() as provider,
        Stack(directory, app, lease=5, PYTHONPATH=ROOT, **otel, **provider.environment()).start(hosts=2) as stack,
    ):
        yield stack


class Trace:
    def __init__(self, receiver):
        self.id, self._receiver = secrets.token_hex(16), receiver
        self.header = {"traceparent": f"00-{self.id}-{CALLERS_SPAN}-01"}

    @property
    def spans(self):
        return list({span.id: span for span in self._receiver.spans if span.trace == self.id}.values())

    async def has(self, *names):
        await eventually(lambda: set(names) <= {span.name for span in self.spans})

    def ancestry(self, name):
        """From the caller's span down to the one that is named."""
        by_id = {span.id: span for span in self.spans}
        chain = [next(span for span in self.spans if span.name == name)]
        while chain[0].parent != CALLERS_SPAN:
            chain.insert(0, by_id[chain[0].parent])
        return [(span.service.removeprefix("runbus-"), span.name) for span in chain]


async def test_one_trace_runs_from_an_http_caller_to_the_steps_across_a_host_kill(stack, receiver, tmp_path):
    trace, body = Trace(receiver), request_body(props={"gate": str(tmp_path / "gate")})
    async with Caller(stack.url) as caller, caller.open("order", body, headers=trace.header) as stream:
        await trace.has("step look-up")
        await stream.until("REASONING_END")
        stack.host_of(body["runId"]).kill()
        (tmp_path / "gate").touch()
        assert (await stream.rest())[-1]["type"] == "RUN_FINISHED"
    await trace.has("submit order", "admit order", "invoke_agent order", "step explain", "step charge")

    assert trace.ancestry("step charge") == [
        ("delivery", "submit order"),
        ("verifier", "admit order"),
        ("host", "invoke_agent order"),
        ("host", "step charge"),
    ]
    assert [span.attributes["runbus.attempt"] for span in trace.spans if span.name == "invoke_agent order"] == [2]
    assert [span.name for span in trace.spans].count("step look-up") == 1


async def test_a_nats_callers_trace_reaches_the_logs_and_the_error_without_what_was_said(stack, receiver):
    trace, body = Trace(receiver), request_body("private words", props={"crash": "private cause"})
    async with await nats.connect(stack.nats_url) as connection:
        results = await connection.subscribe("runbus.results.script.>")
        await connection.jetstream(timeout=30).publish(
            "runbus.run.script", json.dumps(body).encode(), headers=trace.header
        )
        error = json.loads((await results.next_msg(30)).data)["event"]
    await trace.has("admit script", "invoke_agent script", "end script")

    assert (error["type"], error["metadata"]["runbus"]["traceId"]) == ("RUN_ERROR", trace.id)
    assert trace.ancestry("invoke_agent script") == [("verifier", "admit script"), ("host", "invoke_agent script")]
    assert [span.attributes["error.type"] for span in trace.spans if span.name == "end script"] == ["AGENT_ERROR"]
    for kind in ("verifier", "host"):
        logged = f'"trace_id": "{trace.id}"'
        await eventually(lambda kind=kind, logged=logged: any(logged in each.output() for each in stack.all(kind)))
    assert b"private" not in receiver.received


async def test_a_thousand_tokens_make_no_spans_of_their_own(stack, receiver):
    names = ["admit tokens", "invoke_agent tokens", "submit tokens"]
    trace = Trace(receiver)
    async with Caller(stack.url) as caller:
        events = await caller.run("tokens", request_body(props={"count": 1000}), headers=trace.header)
    await trace.has(*names)
    assert len(events) > 1000
    assert {span.name for span in trace.spans} == set(names)


async def test_a_model_call_is_part_of_its_runs_trace(stack, receiver):
    trace = Trace(receiver)
    async with Caller(stack.url) as caller:
        await caller.run("helper", headers=trace.header)
    await trace.has("submit helper", "admit helper", "invoke_agent helper", "chat big")
    assert ("host", "invoke_agent helper") in trace.ancestry("chat big")


def test_with_no_endpoint_the_sdk_is_not_even_imported():
    script = """
import sys
import runbus.delivery.service, runbus.host.service, runbus.verifier.service
from runbus.runtime import traces
with traces.exporting("host"), traces.span("step", {}) as span:
    print(span, [name for name in sys.modules if name.startswith("opentelemetry.sdk")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True) == "None []\n"
