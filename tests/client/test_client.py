"""The same promises over NATS and over HTTP."""

import time
import uuid

import jwt
import pytest

from runbus.client import Client, SyncClient
from runbus.errors import AbortError, AccessError, AgentError, RateLimitError, RequestError, RunbusError
from tests.client.conftest import SECRET


def new_id():
    return uuid.uuid4().hex


async def code_of(call):
    with pytest.raises(RunbusError) as caught:
        await call
    return caught.value.code


async def collect(events):
    return [event async for event in events]


async def test_a_run_gives_its_text_and_result(client):
    outcome = await client.run("inspect", "Hi", state={"n": 1})
    assert (outcome.status, outcome.text) == ("finished", "ok")
    assert (outcome.result["saw"], outcome.result["state"]) == (["Hi"], {"n": 1})


async def test_a_run_can_be_watched_from_every_offset(client):
    events = await collect(client.stream("echo", "Hi"))
    ids = events[0]["threadId"], events[0]["runId"]
    assert [event.offset for event in events] == list(range(5))
    for after in range(-1, 5):
        assert await collect(client.watch(*ids, after=after)) == events[after + 1 :]
    assert await code_of(collect(client.watch(*ids, after=5))) == "INVALID_MESSAGE"


async def test_a_failure_is_raised_as_the_servers_class_after_its_event(client):
    seen = []
    with pytest.raises(AgentError, match="No stock") as caught:
        async for event in client.stream("script", "", forwarded_props={"fail": "No stock.", "code": "SOLD_OUT"}):
            seen.append(event["type"])
    assert (caught.value.code, seen) == ("SOLD_OUT", ["RUN_STARTED", "RUN_ERROR"])
    with pytest.raises(RateLimitError) as caught:
        await client.run("once", "", forwarded_props={"busy": 1, "retryAfter": 7})
    assert caught.value.retry_after_seconds == 7


async def test_refusals_have_their_codes(client):
    assert await code_of(client.run("no such.agent", "Hi")) == "AGENT_NOT_FOUND"
    assert await code_of(client.start("echo", {"messages": 3})) == "INVALID_MESSAGE"
    assert await code_of(client.run("echo", "x" * 17 * 2**20)) == "TOO_LARGE"
    for call in (client.status("no", "such"), client.wait("no", "such"), client.thread("no"), client.delete("no")):
        assert await code_of(call) == "NOT_FOUND"


async def test_a_request_that_is_sent_twice_runs_once(client, client_stack):
    request = client.prepare("inspect", "Hi")
    assert await client.run(request) == await client.run(request)
    assert len(client_stack.journal(request.identity.run_id)) == 1
    assert await code_of(client.start("inspect", "Other", run_id=request.identity.run_id)) == "RUN_CONFLICT"


@pytest.mark.parametrize("version", [{}, {"protocolVersion": "1.0"}])
async def test_a_cancelled_run_raises_abort_in_either_form_of_ending(client, version):
    started = await client.start("hold", {"messages": [], **version})
    await client.cancel(started.thread_id, started.run_id)
    with pytest.raises(AbortError) as caught:
        await client.wait(started.thread_id, started.run_id)
    assert caught.value.is_cancelled
    assert (await client.status(started.thread_id, started.run_id)).status == "cancelled"


async def test_a_question_is_answered_in_a_second_run(client):
    asked = await client.run("approve", "refund")
    assert (asked.status, asked.interrupts[0]["message"]) == ("interrupted", "Refund?")
    resume = [{"interruptId": "q", "status": "resolved", "payload": {"approved": True}}]
    answered = await client.run("approve", thread_id=asked.thread_id, history="append", resume=resume)
    assert answered.result == [["Refund?", {"approved": True}]]


async def test_threads_with_any_id_are_listed_read_and_deleted_by_their_owner_alone(address, client):
    names = ["..", "a/b c.*>?é"]
    async with Client(**address, owner=f"Zoë {new_id()}") as own:
        for name in names:
            await own.run("echo", name, thread_id=name, run_id=name)
            assert [each["content"] for each in (await own.thread(name)).messages] == [name, f"You said: {name}"]
        first = await own.threads(limit=1)
        second = await own.threads(limit=1, cursor=first.next_cursor)
        assert [page.threads[0].thread_id for page in (second, first)] == names
        assert await code_of(client.thread("..")) == "NOT_FOUND"
        await own.delete("..")
        assert await code_of(own.status("..", "..")) == "NOT_FOUND"


async def test_a_request_and_an_event_may_be_larger_than_a_nats_message(client):
    text = "long\u2028line " * 250_000
    assert (await client.run("echo", text)).text == f"You said: {text}"


async def test_an_end_user_is_the_owner_that_the_token_names(client_stack):
    token = jwt.encode({"sub": "ana", "exp": time.time() + 600}, SECRET)
    async with Client(client_stack.url, token=token) as client:
        assert (await client.run("inspect", "Hi")).result["owner"] == client.owner == "ana"
        assert "staff" not in [agent.name for agent in await client.agents()]
        assert await code_of(client.status("t", "r", owner="bo")) == "IDENTITY_MISMATCH"
    with pytest.raises(AccessError):
        await Client(client_stack.url, token=token, owner="bo").__aenter__()
    with pytest.raises(AccessError, match="not valid"):
        await Client(client_stack.url, token="wrong", patience=3600).__aenter__()


def test_the_blocking_client_does_the_same(address):
    with SyncClient(**address) as client:
        assert client.run("echo", "Hi").text == "You said: Hi"
        assert ("echo", "Repeats what it is told.") in [(each.name, each.description) for each in client.agents()]
        for event in client.stream("hold", "Hi"):
            ids = event["threadId"], event["runId"]
            break
        client.cancel(*ids)
        with pytest.raises(AbortError):
            list(client.watch(*ids))
        with pytest.raises(RequestError):
            client.status("no", "such")
        with pytest.raises(TypeError, match="thread_id"):
            client.run("echo", "Hi", thread="t")
