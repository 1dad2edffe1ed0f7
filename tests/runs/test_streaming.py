import asyncio
import json
import random
import socket

import psutil
import pytest

from tests.oracle import judge
from tests.stack import code_of, eventually, path_of, request_body, text_of, types_of

MiB = 2**20


async def test_a_run_reads_the_same_live_by_replay_and_on_another_replica(http, other):
    body = request_body("hello")
    async with http.open("echo", body) as stream:
        events = await stream.rest()
    assert types_of(events) == [
        "RUN_STARTED",
        "TEXT_MESSAGE_START",
        "TEXT_MESSAGE_CONTENT",
        "TEXT_MESSAGE_END",
        "RUN_FINISHED",
    ]
    assert (text_of(events), stream.ids) == ("You said: hello", [0, 1, 2, 3, 4])
    assert await other.events(body) == events
    assert (await other.status(body))["status"] == "finished"


async def test_a_background_run_gives_its_result_and_sees_the_lifespan(http):
    accepted = await http.start("inspect", {"messages": [{"role": "user", "content": "hi"}]})
    assert accepted.keys() == {"threadId", "runId", "status"}
    await http.events(accepted)
    assert (await http.status(accepted))["result"]["deps"] == {"pool": "open"}


async def test_every_cursor_gives_exactly_the_events_after_it(http, other):
    body = request_body(props={"count": 60, "interval": 0.002})
    events = await http.run("tokens", body)
    for after in range(-1, len(events)):
        async with other.follow(body, after) as stream:
            assert await stream.rest() == events[after + 1 :]
            assert stream.ids == list(range(after + 1, len(events)))
    assert (await http.get(path_of(body, "/events?after=61"))).text.count("data:") == 2


@pytest.mark.parametrize("cursor", ["5", "999999", "-2", "abc", "1.5", "9" * 40])
async def test_a_cursor_that_no_event_has_is_refused(http, cursor):
    await http.run("echo", body := request_body())
    response = await http.get(path_of(body, "/events"), headers={"last-event-id": cursor})
    assert code_of(response) == (400, "INVALID_MESSAGE")


async def test_an_unknown_run_or_route_is_not_found(http):
    for path in (path_of(request_body()), path_of(request_body(), "/events"), "/threads/none", "/nowhere"):
        assert code_of(await http.get(path)) == (404, "NOT_FOUND")


async def test_a_stream_cut_again_and_again_joins_up_to_the_uncut_one(http, other):
    body, seen, chance = request_body(props={"count": 300, "interval": 0.002}), [], random.Random(1)
    await http.start("tokens", body)
    while not seen or seen[-1]["type"] != "RUN_FINISHED":
        async with chance.choice([http, other]).follow(body, len(seen) - 1) as stream:
            for _ in range(chance.randint(1, 30)):
                await stream.next()
            seen += stream.events
    assert seen == await http.events(body)


async def test_a_silent_run_is_kept_alive_with_comments(http, gate):
    async with http.open("hold", request_body(props={"gate": str(gate)})) as stream:
        reading = asyncio.create_task(stream.rest())
        await eventually(lambda: stream.comments >= 2)
        gate.touch()
        assert (await reading)[-1]["type"] == "RUN_FINISHED"


async def test_ids_with_any_characters_reach_only_their_own_run(http):
    ids = ["a.b", "a/b", "a b", "*", ">", "a.>", "..", "ü😀", "a%2Fb", "a\r\nb", "=" + "0" * 32, "x" * 300]
    bodies = [request_body(each, thread=each, run=each) for each in ids]
    await asyncio.gather(*(http.run("echo", body) for body in bodies))
    for each, body in zip(ids, bodies, strict=True):
        events = await http.events(body)
        assert (events[0]["threadId"], text_of(events)) == (each, f"You said: {each}")
        assert (await http.thread(body))["threadId"] == each


async def test_a_10_mib_request_and_a_5_mib_event_pass_a_broker_with_default_limits(http, other, nats):
    body = request_body("q" * 10 * MiB, props={"count": 1, "size": 5 * MiB, "resultSize": 2 * MiB})
    events = await http.run("tokens", body)
    assert (len(text_of(events)), len(events[-1]["result"])) == (5 * MiB, 2 * MiB)
    assert await other.events(body) == events
    assert [len(each["content"]) for each in (await other.thread(body))["messages"]] == [10 * MiB, 5 * MiB]
    assert (await nats.read(body, after=1))["oversized"]
    [(_, result)] = await nats.results(body)
    assert result["oversized"] and result["event"]["type"] == "RUN_FINISHED"

    async def only_the_events_are_kept():
        kept = await nats.stored("RUNBUS_PAYLOADS", f"runbus.payload.default.{body['threadId']}.*")
        return sum(len(each.data) for each in kept) < 8 * MiB

    await eventually(only_the_events_are_kept)


async def test_a_stalled_reader_costs_bounded_memory_delays_nobody_and_misses_nothing(stack, http, gate):
    body = request_body(props={"count": 8000, "size": 10_000, "pauseAt": 0, "gate": str(gate)})
    delivery = stack.all("delivery")[0]
    await http.start("tokens", body)
    async with http.follow(body) as stalled:
        await stalled.until("TEXT_MESSAGE_CONTENT")
        before = psutil.Process(delivery.pid).memory_info().rss
        gate.touch()

        async def finished():
            return (await http.status(body))["status"] == "finished"

        await eventually(finished, 90)
        assert psutil.Process(delivery.pid).memory_info().rss - before < 40 * MiB  # the run wrote 80
        await stalled.rest()
    assert stalled.ids == list(range(8004))


async def test_the_same_request_again_is_the_same_run(stack, http, other):
    body = request_body()
    first, second = await asyncio.gather(http.run("inspect", body), other.run("inspect", body))
    reordered = await http.run("inspect", dict(reversed(body.items())))
    assert first == second == reordered
    assert len(stack.journal(body["runId"])) == 1
    changed = await http.post("/agents/inspect", json=body | {"state": {"n": 1}})
    assert code_of(changed) == (409, "RUN_CONFLICT")


@pytest.mark.parametrize(
    ("content", "status", "code", "named"),
    [
        (b"{nope", 400, "INVALID_JSON", "JSON"),
        (b"", 400, "INVALID_JSON", "JSON"),
        ('{"messages":[]}'.encode("utf-16"), 400, "INVALID_JSON", "UTF-8"),
        (b"[]", 400, "INVALID_MESSAGE", "object"),
        (b"{}", 400, "INVALID_MESSAGE", "messages"),
        (b'{"messages":[{"role":"user","content":5}]}', 400, "INVALID_MESSAGE", "messages[0].content"),
        (b'{"messages":[],"runbus":{"onbusy":"reject"}}', 400, "INVALID_MESSAGE", "onbusy"),
        (b'{"messages":[],"threadId":7}', 400, "INVALID_MESSAGE", "threadId"),
        (b'{"messages":[],"state":' + b"[" * 200 + b"]" * 200 + b"}", 413, "TOO_LARGE", "max_json_depth"),
    ],
)
async def test_a_bad_request_gets_the_same_code_over_http_and_nats(http, nats, content, status, code, named):
    response = await http.post("/agents/echo", content=content)
    assert code_of(response) == (status, code)
    assert response.headers["content-type"] == "application/json"
    over_nats = (await nats.submit("echo", content))["error"]
    assert over_nats["code"] == code
    assert named in response.json()["error"]["message"] and named in over_nats["message"]


async def test_a_request_saved_by_a_windows_editor_is_taken(http):
    content = b"\xef\xbb\xbf" + json.dumps(request_body("hi"), indent=2).replace("\n", "\r\n").encode() + b"\r\n\r\n"
    assert "You said: hi" in (await http.post("/agents/echo", content=content)).text


async def test_a_reader_that_leaves_is_forgotten(stack, http):
    await http.start("hold", body := request_body())
    delivery = stack.all("delivery")[0]
    with socket.create_connection(("127.0.0.1", delivery.port)) as raw:
        raw.sendall(f"GET /api/v1{path_of(body, '/events')} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        await eventually(lambda: delivery.metric("runbus_readers") == 1)
    await eventually(lambda: delivery.metric("runbus_readers") == 0)
    await http.cancel(body)


async def test_a_failure_has_one_code_live_by_replay_by_status_and_in_results(stack, http, other, nats):
    opened = [
        {"type": "STEP_STARTED", "stepName": "s"},
        {"type": "TEXT_MESSAGE_START", "messageId": "m"},
        {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "f"},
    ]
    body = request_body(props={"events": opened, "crash": "the secret cause"})
    counted = stack.metric("runbus_errors_total", agent="script", code="AGENT_ERROR")
    events = await http.run("script", body)
    assert set(types_of(events[4:-1])) == {"TEXT_MESSAGE_END", "TOOL_CALL_END", "STEP_FINISHED"}
    assert events[-1]["code"] == (await other.status(body))["error"]["code"] == "AGENT_ERROR"
    assert await other.events(body) == events and "secret cause" not in json.dumps(events)
    assert judge([{"name": "failed", "events": events}])[0]["valid"]
    [(subject, result)] = await eventually(lambda: nats.results(body))
    assert (subject, result["event"]) == ("runbus.results.script.failed.AGENT_ERROR.default", events[-1])
    reference = events[-1]["metadata"]["runbus"]["details"]["reference"]
    [logged] = [
        each for host in stack.all("host") for each in host.logged("agent.failed") if each.get("reference") == reference
    ]
    assert "RuntimeError: the secret cause" in logged["exception"]
    assert stack.metric("runbus_errors_total", agent="script", code="AGENT_ERROR") == counted + 1


async def test_an_offending_event_reaches_no_reader_whether_it_ends_the_run_or_is_dropped(stack, http):
    start, end = ({"type": f"TEXT_MESSAGE_{each}", "messageId": "m"} for each in ("START", "END"))
    props = {"events": [start, end, {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "late"}, start]}
    strict, lenient = [await http.run(agent, request_body(props=props)) for agent in ("script", "lenient")]
    assert text_of(strict) == text_of(lenient) == ""
    assert strict[-1]["code"] == "PROTOCOL_VIOLATION"
    assert strict[-1]["metadata"]["runbus"]["details"] == {
        "rule": "not-open",
        "event": "TEXT_MESSAGE_CONTENT",
        "id": "m",
    }
    assert types_of(lenient)[-3:] == ["TEXT_MESSAGE_START", "TEXT_MESSAGE_END", "RUN_FINISHED"]
    assert stack.metric("runbus_violations_total", agent="lenient", rule="not-open") == 1


async def test_an_agents_own_code_reaches_the_caller_but_makes_no_new_series(stack, http):
    events = await http.run("script", request_body(props={"fail": "Out of stock.", "code": "NO.STOCK"}))
    assert (events[-1]["code"], events[-1]["message"]) == ("NO.STOCK", "Out of stock.")
    assert stack.metric("runbus_errors_total", code="OTHER") >= 1
    assert not any("NO.STOCK" in service.ops("/metrics")[1] for service in stack.services)


async def test_work_is_spread_over_the_hosts(stack, http, gate):
    bodies = [request_body(props={"gate": str(gate)}) for _ in range(10)]
    for body in bodies:
        await http.start("hold", body)
    await eventually(lambda: all(stack.journal(body["runId"]) for body in bodies))
    gate.touch()
    assert len({stack.host_of(body["runId"]).pid for body in bodies}) == 2
