import asyncio
import json
import uuid

import pytest

from tests.stack import Caller, code_of, eventually, path_of, request_body


def said(thread):
    return [message.get("content") for message in thread["messages"]]


def answer(thread, payload=None, status="resolved", interrupt="q", **members):
    resume = [{"interruptId": interrupt, "status": status, "payload": payload or {"approved": True}}]
    return request_body("answer", thread=thread["threadId"], resume=resume, **members)


async def test_a_thread_of_success_failure_and_success_loads_whole(http, other):
    thread = uuid.uuid4().hex
    for agent, text in (("echo", "one"), ("script", "two"), ("tool", "three")):
        body = request_body(
            text, thread=thread, props={"fail": "No."}, runbus={"history": "append", "onBusy": "reject"}
        )
        await http.run(agent, body)
        http, other = other, http
    loaded = await http.thread(body)
    assert said(loaded) == ["one", "You said: one", "two", "three", None, '{"rain":true}', "It rains."]
    assert (loaded["state"]["rain"], loaded["activeRunId"]) == (True, None)


async def test_whoever_has_seen_an_ending_finds_the_thread_up_to_date_and_free(http, other):
    thread = uuid.uuid4().hex
    for turn in range(1, 31):
        body = request_body(str(turn), thread=thread, runbus={"history": "append", "onBusy": "reject"})
        await http.run("echo", body)
        if turn % 2:
            loaded = await other.thread(body)
            assert (len(loaded["messages"]), loaded["activeRunId"]) == (2 * turn, None)


async def test_append_gives_the_agent_the_stored_conversation_and_state(http):
    await http.run("tool", first := request_body("one"))
    events = await http.run("inspect", request_body("two", thread=first["threadId"], runbus={"history": "append"}))
    assert (events[-1]["result"]["saw"][0], events[-1]["result"]["saw"][-1]) == ("one", "two")
    assert events[1]["snapshot"] == events[-1]["result"]["state"] != {}


async def test_regenerating_replaces_the_answer(http):
    await http.run("echo", first := request_body("one"))
    edited = [first["messages"][0] | {"content": "two"}]
    await http.run("echo", request_body(thread=first["threadId"], messages=edited))
    assert said(await http.thread(first)) == ["two", "You said: two"]


async def test_an_answer_that_came_while_a_request_waited_is_kept_in_its_place(http, gate):
    await http.start("inspect", first := request_body("one", props={"gate": str(gate)}))
    second = request_body("two", thread=first["threadId"])
    second["messages"][:0] = first["messages"]
    await http.start("echo", second)
    during = await http.thread(first)
    assert (said(during), during["activeRunId"]) == (["one"], first["runId"])
    gate.touch()
    await http.events(second)
    assert said(await http.thread(first)) == ["one", "ok", "two", "You said: two"]


async def test_a_long_conversation_is_kept_without_leaving_old_copies(http, nats):
    thread = uuid.uuid4().hex
    for _ in range(5):
        await http.run("echo", body := request_body("x" * 30_000, thread=thread, runbus={"history": "append"}))
    assert len((await http.thread(body))["messages"]) == 10

    async def one_copy():
        return len(await nats.stored("RUNBUS_HISTORIES", f"runbus.history.default.{thread}")) == 1

    await eventually(one_copy)


@pytest.mark.parametrize("policy", ["enqueue", "reject", "supersede"])
async def test_twenty_starts_at_once_never_make_two_active_runs(stack, http, other, gate, policy):
    thread = uuid.uuid4().hex
    bodies = [request_body(thread=thread, props={"gate": str(gate)}, runbus={"onBusy": policy}) for _ in range(20)]
    posts = ((http, other)[index % 2].post("/agents/hold/runs", json=body) for index, body in enumerate(bodies))
    responses = await asyncio.gather(*posts)
    accepted = [body for body, response in zip(bodies, responses, strict=True) if response.status_code == 202]
    assert {code_of(each) for each in responses if each.status_code != 202} <= {(409, "THREAD_BUSY")}
    assert len(accepted) == (1 if policy == "reject" else 20)
    queue = await http.thread(bodies[0])
    gate.touch()
    endings = [(await http.events(body))[-1].get("code") for body in accepted]
    assert sorted(endings, key=str) == (
        [None] + ["SUPERSEDED"] * 19 if policy == "supersede" else [None] * len(accepted)
    )
    if policy == "enqueue":
        order = [queue["activeRunId"], *queue["queuedRunIds"]]
        expected = [(run, word) for run in order for word in ("start", "done")]
        assert [(row["run"], row["word"]) for row in stack.notes() if row["thread"] == thread] == expected


async def test_supersede_never_displaces_a_later_request(nats, gate):
    thread = uuid.uuid4().hex
    bodies = [request_body(thread=thread, props={"gate": str(gate)}, runbus={"onBusy": "supersede"}) for _ in range(10)]
    for body in bodies:
        await nats.nats.publish("runbus.run.hold", json.dumps(body).encode())
    assert [(await nats.events(body))[-1]["code"] for body in bodies[:-1]] == ["SUPERSEDED"] * 9
    gate.touch()
    assert (await nats.events(bodies[-1]))[-1]["type"] == "RUN_FINISHED"


async def test_threads_are_listed_newest_first_in_pages(stack, http):
    async with Caller(stack.url, owner=uuid.uuid4().hex) as caller:
        for index in [*range(12), 3]:
            await caller.run("echo", body := request_body(f"topic {index}", thread=f"t{index}"))
            await asyncio.gather(caller.thread(body), http.run("echo"))
        listed, cursor = [], ""
        while cursor is not None:
            page = (await caller.get("/threads", params={"limit": 5, "cursor": cursor})).json()
            listed, cursor = listed + page["threads"], page["nextCursor"]
    assert [each["threadId"] for each in listed] == [f"t{index}" for index in (3, 11, 10, 9, 8, 7, 6, 5, 4, 2, 1, 0)]
    assert listed[0]["title"] == "topic 3"


async def test_deleting_a_thread_cancels_its_runs_and_leaves_only_their_results(http, other, nats):
    thread = uuid.uuid4().hex
    await http.run("tokens", request_body("q" * 700_000, thread=thread, props={"count": 1, "size": 1_200_000}))
    await http.run("script", request_body(thread=thread, props={"fail": "No."}))
    async with http.open("hold", body := request_body(thread=thread)) as stream:
        await stream.until("TOOL_CALL_ARGS")
        await http.start("hold", request_body(thread=thread))
        assert (await other.delete(f"/threads/{thread}")).status_code == 204
        assert (await stream.rest())[-1]["code"] == "CANCELLED"
    for path in (f"/threads/{thread}", path_of(body), path_of(body, "/events")):
        assert code_of(await http.get(path)) == (404, "NOT_FOUND")
    for stream in ("LOG", "PAYLOADS", "INPUTS", "CONTROL"):
        assert await nats.stored(f"RUNBUS_{stream}", f"runbus.*.default.{thread}.*") == []
    assert await nats.stored("RUNBUS_HISTORIES", f"runbus.*.default.{thread}") == []
    assert (await http.run("echo", request_body(thread=thread)))[-1]["type"] == "RUN_FINISHED"


async def test_an_interrupt_is_stored_and_its_answer_reaches_the_next_run(http, other):
    await http.run("approve", asked := request_body("refund"))
    assert (await http.status(asked))["status"] == "interrupted"
    assert [each["id"] for each in (await other.thread(asked))["interrupts"]] == ["q"]
    assert (await other.run("approve", answer(asked)))[-1]["result"] == [["Refund?", {"approved": True}]]
    assert (await http.thread(asked))["interrupts"] == []


async def test_a_wrong_answer_is_refused_and_leaves_the_question_open(http):
    await http.run("approve", asked := request_body("refund"))
    for wrong in (answer(asked, interrupt="other"), answer(asked, {"approved": "yes"}), answer(request_body())):
        assert code_of(await http.post("/agents/approve", json=wrong)) == (409, "INVALID_RESUME")
    assert (await http.run("approve", answer(asked)))[-1]["result"]
    assert code_of(await http.post("/agents/approve", json=answer(asked, {"approved": False}))) == (
        409,
        "INVALID_RESUME",
    )


async def test_a_late_answer_is_refused_but_can_be_given_up(http):
    await http.run("approve", asked := request_body("refund", props={"expiresIn": -1}))
    assert "expired" in (await http.post("/agents/approve", json=answer(asked))).json()["error"]["message"]
    assert (await http.run("approve", answer(asked, status="cancelled")))[-1]["type"] == "RUN_FINISHED"


async def test_one_answer_sent_to_two_replicas_at_once_takes_effect_once(stack, http, other):
    await http.run("approve", asked := request_body("refund"))
    first, second = answer(asked), answer(asked)
    endings = await asyncio.gather(http.run("approve", first), other.run("approve", second))
    assert [events[-1]["type"] for events in endings] == ["RUN_FINISHED"] * 2
    assert len(stack.journal(first["runId"]) + stack.journal(second["runId"])) == 1


async def test_a_run_with_no_answer_cancels_the_question(http):
    await http.run("approve", asked := request_body("refund"))
    await http.run("approve", request_body("never mind", thread=asked["threadId"]))
    assert (await http.thread(asked))["interrupts"] == []
    assert code_of(await http.post("/agents/approve", json=answer(asked))) == (409, "INVALID_RESUME")
    assert (await http.run("approve", answer(asked, status="cancelled")))[-1]["result"] == []


async def test_a_doubled_answer_does_not_answer_the_next_question_of_the_same_id(stack, http, gate):
    await http.run("approve", asked := request_body("refund"))
    first, double = (answer(asked, props={"gate": str(gate), "askAgain": True}) for _ in range(2))
    for body in (first, double):
        await http.start("approve", body)
    gate.touch()
    await http.events(double)
    assert stack.journal(double["runId"]) == []
    assert [each["id"] for each in (await http.thread(asked))["interrupts"]] == ["q"]
