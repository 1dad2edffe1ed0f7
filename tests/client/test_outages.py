"""What the client does when something between it and the run goes away."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from runbus.client import Client
from runbus.errors import ConfigError, RequestError, ServiceError
from tests.stack import Broker, Stack, free_port

STARTED = {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
FINISHED = STARTED | {"type": "RUN_FINISHED"}


async def test_readers_resume_after_their_replica_and_the_broker_are_killed(tmp_path):
    props = {"count": 20, "pauseAt": 5, "gate": str(gate := tmp_path / "gate")}
    with Stack(tmp_path, lease=30, disconnect_grace=120).start() as stack:
        async with Client(stack.url) as web, Client(stack.nats_url) as backend:
            request = web.prepare("tokens", "Hi", forwarded_props=props)
            readers = [web.stream(request), backend.stream(request)]
            seen = [[await anext(reader) for _ in range(8)] for reader in readers]
            for process in (stack.all("delivery")[0], stack.broker):
                process.kill()
                process.start()
            gate.touch()
            for reader, events in zip(readers, seen, strict=True):
                events += [event async for event in reader]
    assert [event.offset for event in seen[0]] == list(range(24))
    assert seen[0] == seen[1]
    assert seen[0][-1]["type"] == "RUN_FINISHED"


@pytest.mark.parametrize("scheme", ["nats", "http"])
async def test_an_absent_server_is_named_without_its_password(scheme):
    port = free_port()
    with pytest.raises(ServiceError, match=f"127.0.0.1:{port} cannot be reached") as caught:
        await Client(f"{scheme}://me:hunter2@127.0.0.1:{port}", patience=3600).__aenter__()
    assert "hunter2" not in caught.value.message


async def test_refused_credentials_are_an_error_at_once(tmp_path):
    broker = Broker(tmp_path, config='authorization { token: "right" }')
    try:
        with pytest.raises(ConfigError, match="refused the credentials"):
            await Client(broker.wait_ready().url, token="wrong", patience=3600).__aenter__()
        with pytest.raises(ServiceError, match="No runbus service has started"):
            await Client(broker.url, token="right").__aenter__()
    finally:
        broker.kill()


@asynccontextmanager
async def serving(*answers):
    """A stand-in for delivery, for frames that the real one sends only in a race. Gives its URL and requests."""
    waiting, asked = [("200", "application/json", '{"owner":"default","kind":"backend", "claims": {}}'), *answers], []

    async def answer(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
        status, kind, body = waiting.pop(0)
        writer.write(f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n{body}".encode())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


def stream(*frames):
    lines = [("" if id is None else f"id: {id}\n") + f"data: {json.dumps(event)}\n\n" for id, event in frames]
    return "200", "text/event-stream", "".join(lines)


async def test_an_error_frame_without_an_id_is_the_readers_failure_and_no_event():
    answers = [
        stream((0, STARTED), (None, ServiceError(code="UNAVAILABLE").to_event())),
        ("502", "text/html", "<h1>Bad gateway</h1>"),
        stream((1, FINISHED)),
        stream((0, STARTED), (None, RequestError(code="EXPIRED").to_event())),
    ]
    async with serving(*answers) as (url, asked), Client(url) as client:
        assert [event async for event in client.watch("t", "r")] == [STARTED, FINISHED]
        assert [path.rpartition("=")[2] for path in asked[1:]] == ["-1", "0", "0"]
        events = client.watch("t", "r")
        assert await anext(events) == STARTED
        with pytest.raises(RequestError, match="no longer kept"):
            await anext(events)


async def test_an_outage_is_borne_only_as_long_as_patience_says():
    async with serving(("503", "text/html", "")) as (url, _), Client(url, patience=0) as client:
        with pytest.raises(ServiceError, match="status 503"):
            await client.wait("t", "r")


def refusal():
    error = ServiceError("No verifier answers.", code="UNAVAILABLE")
    return "503", "application/json", json.dumps({"error": error.to_dict()})


async def test_a_read_waits_out_unavailable_until_its_patience_is_spent():
    listing = "200", "application/json", '{"agents": []}'
    answers = refusal(), refusal(), listing, refusal(), stream((0, FINISHED))
    async with serving(*answers) as (url, _), Client(url) as client:
        assert await client.agents() == []
        assert (await client.wait("t", "r")).status == "finished"
    async with serving(*[refusal()] * 6, listing) as (url, asked), Client(url, patience=0.1) as client:
        with pytest.raises(ServiceError, match="No verifier answers"):
            await client.agents()
        assert len(asked[1:]) >= 2


@pytest.mark.parametrize("method", ["start", "run"])
async def test_a_run_request_that_is_refused_as_unavailable_is_not_sent_again(method):
    async with serving(*[refusal()] * 10) as (url, asked), Client(url, patience=1) as client:
        with pytest.raises(ServiceError, match="No verifier answers"):
            await getattr(client, method)("echo", "Hi")
        assert len(asked[1:]) == 1
