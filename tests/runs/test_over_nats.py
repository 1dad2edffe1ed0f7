import asyncio
import hashlib
import json
import random
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

import pytest

from runbus.client import Client
from tests.stack import eventually, request_body, text_of
from tests.stack.processes import ROOT


async def test_a_subscriber_hears_the_same_events_that_can_be_read_back(nats, http):
    body = request_body(props={"count": 20, "interval": 0.002})
    live = await nats.nats.subscribe(f"runbus.events.default.{body['threadId']}.{body['runId']}")
    reply = await nats.submit("tokens", body)
    assert (reply["threadId"], reply["runId"]) == (body["threadId"], body["runId"])
    events, record = [], {}
    while record.get("status") != "finished":
        record = json.loads((await live.next_msg(30)).data)
        assert record["offset"] == len(events)
        events += record["events"]
    assert events == await nats.events(body) == await http.events(body)
    assert await nats.read(body, after=len(events) - 1) == {"offset": len(events), "status": "finished", "events": []}
    [(subject, result)] = await eventually(lambda: nats.results(body))
    assert (subject, result["owner"], result["event"]) == (
        "runbus.results.tokens.finished.OK.default",
        "default",
        events[-1],
    )


@pytest.mark.parametrize(
    ("agent", "last"), [("echo", "RUN_FINISHED"), ("tool", "RUN_FINISHED"), ("script", "RUN_ERROR")]
)
def test_the_example_with_no_runbus_import_works(stack, agent, last):
    example = ROOT / "examples/plain_nats.py"
    assert "import runbus" not in example.read_text() and "from runbus" not in example.read_text()
    command = [sys.executable, example, agent, "hi", stack.nats_url]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    assert [json.loads(line)["type"] for line in (lines[0], lines[-1])] == ["RUN_STARTED", last]


async def test_a_long_run_is_read_in_pages_that_fit_a_message(nats):
    await nats.submit("tokens", body := request_body(props={"count": 3000, "size": 1000}))
    assert len(text_of(await nats.events(body))) == 3_000_000


async def test_a_page_holds_as_many_records_as_fit(nats, http):
    events = await http.run("tokens", body := request_body(props={"count": 40, "interval": 0.003}))
    assert await nats.read(body) == {"offset": 0, "status": "finished", "events": events}


async def test_an_owner_that_is_no_token_is_hashed_in_subjects(nats):
    await nats.submit("echo", body := request_body(runbus={"owner": "ana@example.com"}))
    owner = "=" + hashlib.sha256(b"ana@example.com").hexdigest()[:32]
    assert text_of(await nats.events(body, owner)) == "You said: hi"
    assert (await nats.read(body))["error"]["code"] == "NOT_FOUND"


@pytest.mark.parametrize("agent", ["nobody", "no.body", "*"])
async def test_a_request_for_an_unknown_agent_is_refused_and_recorded(nats, agent):
    body = request_body()
    assert (await nats.submit(agent, body))["error"]["code"] == "AGENT_NOT_FOUND"
    [(subject, result)] = await nats.results(body, "runbus.results.*.failed.AGENT_NOT_FOUND.*")
    assert result["refused"] and len(subject.split(".")) == 6
    assert "error" not in await nats.submit("echo", body)  # a refusal uses up no run id


async def test_a_reused_run_id_is_refused_without_disturbing_the_run_that_has_it(nats):
    await nats.submit("echo", body := request_body("first"))
    assert (await nats.submit("echo", body | {"messages": []}))["error"]["code"] == "RUN_CONFLICT"
    assert text_of(await nats.events(body)) == "You said: first"


@asynccontextmanager
async def losing_an_ack(url):
    """A way to the broker that loses the ack of the first run request. Gives its URL, and the acks that came."""
    broker, acks, relays = urlsplit(url), [], []

    async def carry(reader, writer):
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while line := await reader.readline():
                has_body = line.startswith((b"PUB ", b"HPUB ", b"MSG ", b"HMSG "))
                body = await reader.readexactly(int(line.split()[-1]) + 2) if has_body else b""
                if body.startswith(b'{"stream":"RUNBUS_REQUESTS"'):
                    acks.append(body)
                    if len(acks) == 1:
                        continue
                writer.write(line + body)

    async def relay(from_client, to_client):
        relays.append(asyncio.current_task())
        from_broker, to_broker = await asyncio.open_connection(broker.hostname, broker.port)
        await asyncio.gather(carry(from_client, to_broker), carry(from_broker, to_client))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}", acks
        await asyncio.gather(*relays)


async def test_a_large_request_that_is_sent_again_for_a_lost_ack_runs_once_and_whole(stack, http, gate):
    await http.start("hold", ahead := request_body(props={"gate": str(gate)}))  # so that its chunks are read later
    text = " ".join(map(str, range(200_000)))
    async with losing_an_ack(stack.nats_url) as (url, acks), Client(url) as client:
        run = await client.start("inspect", text, thread_id=ahead["threadId"], on_busy="enqueue")
        assert len(acks) >= 2
        await http.run("inspect")  # an agent's requests are handed out in order, so a second copy has been by now
        gate.touch()
        assert (await client.wait(run.thread_id, run.run_id)).result["saw"][-1] == text
    assert len(stack.journal(run.run_id)) == 1


async def test_a_reply_subject_cannot_make_the_verifier_write_to_a_store(nats):
    body = request_body()
    await nats.jetstream.publish(
        "runbus.run.echo", json.dumps(body).encode(), headers={"Runbus-Reply": "runbus.log.a.b.c"}
    )
    await nats.events(body)
    assert await nats.stored("RUNBUS_LOG", "runbus.log.a.b.c") == []


def mutated(value, chance):
    junk = [None, True, -1, 2**70, 1.5, "", "x" * 600, "a.b", [], {}, [[]], {"type": 1}, "RUN_FINISHED"]
    if chance.random() < 0.12:
        return chance.choice(junk)
    if isinstance(value, dict):
        return {name: mutated(item, chance) for name, item in value.items() if chance.random() > 0.05}
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def garbled(value, chance):
    data = json.dumps(mutated(value, chance)).encode()
    return chance.choice([data] * 6 + [data[: chance.randrange(len(data))], chance.randbytes(20), b"[" * 50_000])


async def test_fuzzed_requests_controls_and_batches_leave_every_service_alive_and_nothing_looping(stack, nats, http):
    chance, parcels = random.Random(4), await nats.nats.subscribe("runbus.verify.*")
    victims = [request_body() for _ in range(30)]
    for body in victims:
        await http.start("hold", body)
    claims = {}
    while len(claims) < len(victims):
        claims |= {
            item[1][2]: item[1:3] for item in json.loads((await parcels.next_msg(30)).data)[1] if item[0] == "Output"
        }
    event = {"type": "TOOL_CALL_START", "toolCallId": "t", "toolCallName": "f", "metadata": {"a": 1}}
    ending = {
        "type": "RUN_ERROR",
        "message": "m",
        "code": "X",
        "metadata": {"runbus": {"kind": "agent", "details": {}}},
    }
    for _ in range(300):
        extra = {"runbus": {"owner": "fuzz", "onBusy": "enqueue", "history": "append"}, "state": {}, "resume": []}
        headers = chance.choice(
            [None, {"Runbus-Sender": garbled({"caller": {"kind": "user"}}, chance).hex()[:99]}, {"Runbus-Reply": "a b"}]
        )
        await nats.jetstream.publish("runbus.run.echo", garbled(request_body() | extra, chance), headers=headers)
        await nats.jetstream.publish(
            f"runbus.control.fuzz.t.r{chance.randrange(9)}", garbled({"type": "cancel"}, chance)
        )
        batch = {
            "events": [event],
            "usage": [{"model": "m"}],
            "rewind": {"messages": [{"id": "a", "role": "user", "content": "c"}], "state": {}},
        }
        batch |= chance.choice([{}, {"ending": {"event": ending}}])
        item = ["Output", *chance.choice(list(claims.values())), chance.randrange(1, 5), mutated(batch, chance), []]
        await nats.nats.publish(
            "runbus.verify.any",
            chance.choice([json.dumps(["fuzz", [item]]).encode(), garbled(["fuzz", [item]], chance)]),
        )
        for subject in ("read.a.b.c", "ask.thread", "pulse", "held", "readers"):
            await nats.nats.publish(
                f"runbus.{subject}", garbled({"after": 1, "owner": "o", "thread_id": "t"}, chance), reply="nobody"
            )
    for body in victims:
        await http.cancel(body)

    async def drained():
        waiting = [
            await nats.jetstream.consumer_info(*each)
            for each in (("RUNBUS_REQUESTS", "echo"), ("RUNBUS_REQUESTS", "hold"), ("RUNBUS_CONTROL", "verifiers"))
        ]
        return not any(each.num_pending + each.num_ack_pending for each in waiting)

    await eventually(drained)
    assert text_of(await http.run("echo")) == "You said: hi"
    for service in stack.services:
        assert service.is_ready()
        assert (
            service.logged("task.failed")
            + service.logged("broker.handler_failed")
            + service.logged("request.unreadable")
            == []
        )
