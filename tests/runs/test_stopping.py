import asyncio
import json

import pytest

from tests.oracle import judge
from tests.stack import eventually, request_body, types_of


def words(stack, body):
    return [word for word, _ in stack.journal(body["runId"])]


async def test_a_cancel_on_any_replica_ends_the_run_for_every_reader_and_unwinds_the_agent(stack, http, other):
    body, failures = request_body(), stack.metric("runbus_errors_total", agent="hold")
    cancelled = stack.metric("runbus_runs_total", agent="hold", status="cancelled")
    async with http.open("hold", body) as first, other.follow(body) as second:
        await first.until("TOOL_CALL_ARGS")
        await other.cancel(body)
        events = await first.rest()
        assert await second.rest() == events
    assert set(types_of(events[-4:-1])) == {"TOOL_CALL_END", "TEXT_MESSAGE_END", "STEP_FINISHED"}
    assert (events[-1]["code"], (await http.status(body))["status"]) == ("CANCELLED", "cancelled")
    await eventually(lambda: words(stack, body) == ["start", "aborted:CANCELLED"])
    assert stack.metric("runbus_errors_total", agent="hold") == failures
    await eventually(lambda: stack.metric("runbus_runs_total", agent="hold", status="cancelled") == cancelled + 1)


async def test_a_1_0_client_gets_its_cancel_as_an_outcome(http, nats):
    async with http.open("hold", body := request_body(protocolVersion="1.0")) as stream:
        await stream.until("TOOL_CALL_ARGS")
        await nats.control(body)
        events = await stream.rest()
    assert (events[-1]["type"], events[-1]["outcome"]) == ("RUN_FINISHED", {"type": "cancelled"})
    assert judge([{"name": "cancelled", "events": events}])[0]["valid"]
    assert (await http.status(body))["error"]["code"] == "CANCELLED"


async def test_a_cancel_right_behind_its_request_is_not_lost(nats):
    bodies = [request_body() for _ in range(30)]
    for body in bodies:
        await nats.nats.publish("runbus.run.hold", json.dumps(body).encode())
        await nats.nats.publish(f"runbus.control.default.{body['threadId']}.{body['runId']}", b'{"type":"cancel"}')
    assert {(await nats.events(body))[-1]["code"] for body in bodies} == {"CANCELLED"}


async def test_a_cancel_that_overtakes_its_request_keeps_the_agent_from_starting(stack, http):
    await http.cancel(body := request_body())
    assert types_of(await http.run("hold", body)) == ["RUN_STARTED", "RUN_ERROR"]
    assert words(stack, body) == []


async def test_a_queued_run_can_be_cancelled_and_a_finished_one_stays_finished(stack, http, gate):
    first = request_body(props={"gate": str(gate)})
    second = request_body(thread=first["threadId"])
    await http.start("hold", first)
    assert (await http.start("hold", second))["status"] == "queued"
    await http.cancel(second)
    assert (await http.events(second))[-1]["code"] == "CANCELLED"
    gate.touch()
    events = await http.events(first)
    await http.cancel(first)
    await http.run("echo", request_body(thread=first["threadId"]))
    assert await http.events(first) == events and events[-1]["type"] == "RUN_FINISHED"
    assert words(stack, second) == []


async def test_a_run_whose_reader_left_ends_after_the_grace(http):
    async with http.open("hold", body := request_body(protocolVersion="1.0")) as stream:
        await stream.until("TOOL_CALL_ARGS")

    async def ended():
        return (await http.status(body))["error"]

    assert (await eventually(ended))["code"] == "DISCONNECTED"
    assert (await http.events(body))[-1]["type"] == "RUN_ERROR"


async def control_is_settled(nats, body):
    """Whether the run's disconnect message is stored, and has been dealt with."""
    stored = await nats.stored("RUNBUS_CONTROL", f"runbus.control.default.{body['threadId']}.*")
    return (
        stored
        and (await nats.jetstream.consumer_info("RUNBUS_CONTROL", "verifiers")).ack_floor.stream_seq >= stored[-1].seq
    )


async def test_a_reader_on_another_replica_keeps_the_run_going_until_it_leaves_too(http, other, nats):
    async with http.open("hold", body := request_body()) as first, other.follow(body) as second:
        await second.until("TOOL_CALL_ARGS")
        await first.response.aclose()
        await eventually(lambda: control_is_settled(nats, body))
        assert (await http.status(body))["status"] == "running"
    assert (await nats.events(body))[-1]["code"] == "DISCONNECTED"


async def test_on_disconnect_continue_lets_the_run_go_on(http, nats, gate):
    body = request_body(props={"gate": str(gate)}, runbus={"onDisconnect": "continue"})
    async with http.open("hold", body) as stream:
        await stream.until("TOOL_CALL_ARGS")
    await eventually(lambda: control_is_settled(nats, body))
    gate.touch()
    assert (await http.events(body))[-1]["type"] == "RUN_FINISHED"


async def test_a_background_run_is_not_tied_to_its_readers(stack, http, nats, gate):
    await http.start("hold", body := request_body(props={"gate": str(gate)}))
    async with http.follow(body) as stream:
        await stream.until("TOOL_CALL_ARGS")
    await eventually(lambda: stack.metric("runbus_readers") == 0)
    gate.touch()
    assert (await http.events(body))[-1]["type"] == "RUN_FINISHED"
    assert await nats.stored("RUNBUS_CONTROL", f"runbus.control.default.{body['threadId']}.*") == []


@pytest.mark.parametrize("policy", ["enqueue", "reject"])
async def test_a_new_run_replaces_an_abandoned_one(http, other, nats, policy):
    async with http.open("hold", first := request_body()) as stream:
        await stream.until("TOOL_CALL_ARGS")
    await eventually(lambda: nats.stored("RUNBUS_CONTROL", f"runbus.control.default.{first['threadId']}.*"))
    accepted = await other.start("echo", request_body(thread=first["threadId"], runbus={"onBusy": policy}))
    assert accepted["status"] != "queued"
    assert (await http.events(first))[-1]["code"] == "DISCONNECTED"


async def test_a_run_past_its_timeout_is_stopped(stack, http):
    events = await http.run("hasty", body := request_body())
    assert (events[-1]["code"], events[-1]["metadata"]["runbus"]["retryable"]) == ("TIMEOUT", True)
    await eventually(lambda: words(stack, body)[-1].startswith("aborted"))


async def test_a_run_that_waits_too_long_for_a_host_says_so(stack, http):
    async with http.open("impatient", first := request_body()) as running:
        await running.until("TOOL_CALL_ARGS")
        assert (await http.run("impatient", second := request_body()))[-1]["code"] == "QUEUE_TIMEOUT"
        await http.cancel(first)
    assert words(stack, second) == []


async def test_concurrency_holds_over_both_hosts_and_its_slots_come_back(stack, http, tmp_path):
    gates = [tmp_path / str(index) for index in range(6)]
    bodies = [request_body(props={"gate": str(each)}) for each in gates]
    for body in bodies:
        await http.start("pairs", body)

    def active():
        return [index for index, body in enumerate(bodies) if words(stack, body) == ["start"]]

    for left in range(6, 0, -1):
        await eventually(lambda: len(active()) >= min(left, 2))  # noqa: B023
        await http.run("echo")  # time enough for one too many to start
        running = active()
        assert len(running) == min(left, 2)
        if left % 2:
            gates[running[0]].touch()
        else:
            await http.cancel(bodies[running[0]])
        await http.events(bodies[running[0]])
        await eventually(lambda: running[0] not in active())  # noqa: B023
    await asyncio.gather(*map(http.events, bodies))


async def test_a_reader_that_leaves_with_a_second_request_on_its_socket_is_missed_too(stack, http):
    data = json.dumps(body := request_body()).encode()
    answer, socket = await asyncio.open_connection("127.0.0.1", stack.all("delivery")[0].port)
    socket.write(b"POST /api/v1/agents/hold HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
    await answer.readuntil(b"TOOL_CALL_ARGS")
    socket.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
    socket.close()
    await eventually(lambda: words(stack, body) == ["start", "aborted:DISCONNECTED"])
    await eventually(lambda: stack.metric("runbus_readers") == 0)
