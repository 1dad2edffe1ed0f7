"""A worker in any language: nothing here uses the SDK."""

import json
from contextlib import asynccontextmanager

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.assistant.scripts import do, results
from tests.stack import eventually, request_body
from tests.workers.keys import API_KEY, WORKER_KEY, token_for

RAW = {"name": "raw", "safety": "read", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}


def dial(url, key=WORKER_KEY, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(f"{url.replace('http', 'ws')}/api/v1/workers", additional_headers=headers, proxy=None, **options)


async def exchange(socket, frame):
    await socket.send(frame if isinstance(frame, str | bytes) else json.dumps(frame))
    return json.loads(await socket.recv())


@asynccontextmanager
async def registered(stack, **spec):
    async with dial(stack.url) as socket:
        answer = await exchange(socket, {"type": "register", "id": 1, "tools": [RAW | spec]})
        assert answer == {"type": "registered", "id": 1, "tools": ["raw"]}
        yield socket
    await eventually(lambda: stack.metric("runbus_workers") == 0)


async def refused(url, key, **options):
    with pytest.raises(InvalidStatus) as raised:
        await dial(url, key, **options)
    return raised.value.response.status_code


@pytest.mark.parametrize("key", [None, "wrong", API_KEY, token_for("ana")], ids=["none", "wrong", "backend", "user"])
async def test_only_a_worker_key_opens_the_socket(stack, key):
    assert await refused(stack.url, key) == 401


async def test_with_no_worker_keys_only_an_open_service_takes_workers_and_never_a_page(stack):
    page = "https://shop.example"
    closed = stack.add("delivery", worker_keys="")
    opened = stack.add("delivery", auth="none", api_keys="", jwt_secret="", worker_keys="", allowed_origins=page)
    try:
        assert await refused(closed.wait_ready().url, None) == 401
        for origin in (page, "https://other.example", "null"):
            assert await refused(opened.wait_ready().url, None, origin=origin) == 403
        async with dial(opened.url, None) as socket:
            assert (await exchange(socket, {"type": "register"}))["type"] == "registered"
    finally:
        closed.kill()
        opened.kill()


async def test_a_bad_frame_is_named_and_the_socket_stays_open(stack):
    def register(**spec):
        return {"type": "register", "tools": [RAW | spec]}

    async with dial(stack.url) as socket:
        for frame, code, named in (
            ("{", "INVALID_JSON", None),
            ("", "INVALID_JSON", None),
            (b"\xff", "INVALID_JSON", None),
            ("[]", "INVALID_MESSAGE", None),
            ({}, "INVALID_MESSAGE", None),
            ({"type": "dance"}, "INVALID_MESSAGE", "dance"),
            ({"type": "result", "id": "1", "ok": True}, "NOT_REGISTERED", "result"),
            ({"type": "set_state", "owner": "ana", "state": "vip"}, "NOT_REGISTERED", "set_state"),
            ({"type": "register", "tools": [{"name": "raw"}]}, "INVALID_MESSAGE", "register"),
            ({"type": "register", "tools": [RAW, RAW]}, "INVALID_MESSAGE", "register"),
            (register(name=">"), "INVALID_MESSAGE", "register"),
            (register(name="raw\n"), "INVALID_MESSAGE", "register"),
            (register(description="x" * 100_000), "INVALID_MESSAGE", "register"),
            (register(parameters={"type": "object", "required": 1}), "INVALID_MESSAGE", "register"),
        ):
            answer = await exchange(socket, frame)
            assert (answer["type"], answer["error"]["code"], answer.get("frame")) == ("error", code, named), frame
        assert (await exchange(socket, register()))["type"] == "registered"
        assert (await exchange(socket, {"type": "result", "ok": True}))["error"]["code"] == "INVALID_MESSAGE"
        answer = await exchange(socket, {"type": "set_state", "id": "s", "owner": "ana", "state": "king"})
        assert (answer["id"], answer["frame"], answer["error"]["code"]) == ("s", "set_state", "SET_STATE_FAILED")
        answer = await exchange(socket, {"type": "set_state", "id": "s", "owner": "ana", "state": "vip"})
        assert answer == {"type": "ack", "id": "s"}


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"ok": True, "result": 4}, 4),
        ({"ok": False, "error": {"code": "MINE", "message": "Sold out."}}, ["HANDLER_ERROR", "Sold out.", False]),
        ({"ok": "yes"}, ["OUTCOME_UNKNOWN", "The worker answered, but its result could not be read.", False]),
    ],
)
async def test_an_invoke_is_answered_by_a_result(stack, caller, owner, members, expected):
    async with registered(stack) as socket, caller.open("far", request_body(do(("raw", {"n": 2})))) as stream:
        invoke = json.loads(await socket.recv())
        assert (invoke["type"], invoke["tool"], invoke["arguments"]) == ("invoke", "raw", {"n": 2})
        assert invoke["context"]["owner"] == owner
        assert invoke["context"]["idempotencyKey"]
        await socket.send(json.dumps({"type": "result", "id": invoke["id"], **members}))
        (result,) = results(await stream.rest())
    assert (result["result"] if result["ok"] else list(result["error"].values())) == expected


async def test_cancelling_the_run_cancels_the_call(stack, caller):
    async with registered(stack) as socket:
        await caller.start("far", body := request_body(do("raw")))
        invoke = json.loads(await socket.recv())
        await caller.cancel(body)
        assert json.loads(await socket.recv()) == {"type": "cancel", "id": invoke["id"]}


async def test_a_call_that_takes_too_long_is_cancelled(stack, caller):
    async with registered(stack, timeoutSeconds=0.05) as socket:
        events = await caller.run("far", request_body(do("raw")))
        assert [json.loads(await socket.recv())["type"] for _ in range(2)] == ["invoke", "cancel"]
    assert results(events)[0]["error"]["code"] == "TOOL_TIMEOUT"


async def test_a_dropped_worker_fails_its_calls_at_once(stack, caller):
    async with (
        registered(stack, timeoutSeconds=3600) as socket,
        caller.open("far", request_body(do("raw"))) as stream,
    ):
        await socket.recv()
        socket.transport.abort()
        assert results(await stream.rest())[0]["error"]["code"] == "TOOL_UNAVAILABLE"
