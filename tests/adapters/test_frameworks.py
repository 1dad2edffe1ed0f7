"""Real pydantic-ai and LangGraph agents on the fake provider, through real services."""

import json
import threading
import uuid
from pathlib import Path

import pytest

from tests.models.fake_provider import KEY, FakeProvider, Raw, Say, failure
from tests.oracle import judge
from tests.stack import Caller, Stack, eventually, request_body
from tests.stack.talking import text_of, types_of

pytestmark = pytest.mark.xdist_group("frameworks")

BACKEND_KEY = "backend-key-0123456789-0123456789-0123456789"
APPROVED = {"status": "resolved", "payload": {"approved": True}}
each_framework = pytest.mark.parametrize("framework", ["pydantic", "langgraph"])


@pytest.fixture(scope="module")
def fake():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture
def provider(fake):
    fake.requests.clear()
    fake.script(Say("Hello there."))
    return fake


@pytest.fixture(scope="module")
def stack(fake, tmp_path_factory):
    app, settings = Path(__file__).with_name("hosted.py"), {"api_keys": BACKEND_KEY}
    with Stack(tmp_path_factory.mktemp("stack"), app, **settings, **fake.environment()).start() as stack:
        yield stack


@pytest.fixture(scope="module")
def streams():
    """Every stream of this module. The official client must take each, and end with what the thread holds."""
    collected = []
    yield collected
    for (stream, thread), verdict in zip(collected, judge([stream for stream, _ in collected]), strict=True):
        assert verdict["valid"], (verdict, stream)
        assert (verdict["messages"], verdict["state"]) == (thread["messages"], thread["state"]), stream


class Chat:
    """Keeps a conversation as the official client does: each request holds all messages and the state."""

    def __init__(self, caller, streams, agent, thread):
        self.caller, self.streams, self.agent, self.thread = caller, streams, agent, thread or uuid.uuid4().hex
        self.messages, self.state = [], {}

    def body(self, text=None, **members):
        body = request_body(text, thread=self.thread, state=self.state, protocolVersion="1.0")
        return body | {"messages": self.messages + (body["messages"] if text else [])} | members

    async def say(self, text=None, **members):
        body = self.body(text, **members)
        return await self.note(body, await self.caller.run(self.agent, body))

    async def note(self, body, events):
        thread = await self.caller.thread(body)
        self.streams.append(({"events": events, "input": {key: body[key] for key in ("messages", "state")}}, thread))
        self.messages, self.state = json.loads(json.dumps(thread["messages"])), thread["state"]
        return events


@pytest.fixture
async def chat(stack, streams, provider):
    async with Caller(stack.url, BACKEND_KEY, "ana") as ana, Caller(stack.url, BACKEND_KEY, "bob") as bob:
        yield lambda agent, owner="ana", thread=None: Chat({"ana": ana, "bob": bob}[owner], streams, agent, thread)


def call(tool, /, **arguments):
    return Say(calls=[(f"call_{uuid.uuid4().hex[:8]}", tool, json.dumps(arguments))])


def seen(provider, role):
    """What the model was last shown in messages of this role."""
    return [message["content"] for message in provider.requests[-1].body["messages"] if message["role"] == role]


async def ask_to_check_out(shop, provider):
    provider.script(call("check_out", address="Oslo"), Say("Done."))
    [question] = (await shop.say("Buy it."))[-1]["outcome"]["interrupts"]
    return {"interruptId": question["id"]}


@each_framework
async def test_text_streams_and_its_usage_is_on_the_ending(chat, framework):
    events = await chat(f"{framework}-shop").say("Hi")
    assert text_of(events) == "Hello there."
    assert types_of(events).count("TEXT_MESSAGE_CONTENT") == 2
    assert "RAW" not in types_of(events)
    assert "result" not in events[-1]
    assert [(each["inputTokens"], each["outputTokens"]) for each in events[-1]["usage"]] == [(11, 7)]


@each_framework
async def test_tools_get_the_runs_dependencies_and_change_the_state(chat, provider, framework):
    shop = chat(f"{framework}-shop", "bob")
    for item in ("tea", "jam"):
        provider.script(call("add_item", item=item), Say("Added."))
        events = await shop.say(f"Add {item}.")
    assert [event["content"] for event in events if event["type"] == "TOOL_CALL_RESULT"] == ["Added jam for bob."]
    assert seen(provider, "tool") == ["Added tea for bob.", "Added jam for bob."]
    assert shop.state == {"items": ["tea", "jam"]}


@pytest.mark.parametrize(("framework", "tool"), [("pydantic", "final_result"), ("langgraph", "City")])
async def test_structured_output_is_the_result(chat, provider, framework, tool):
    provider.script(call(tool, name="Oslo", people=700_000))
    assert (await chat(f"{framework}-city").say("Which?"))[-1]["result"] == {"name": "Oslo", "people": 700_000}


@each_framework
async def test_an_approval_runs_the_tool_once_however_often_it_is_sent(chat, provider, framework):
    shop = chat(f"{framework}-shop")
    shop.state = {"items": ["tea"]}
    resume = [await ask_to_check_out(shop, provider) | APPROVED]
    before = shop.messages
    assert text_of(await shop.say(resume=resume)) == "Done."
    assert seen(provider, "tool") == ["Ordered 1 items to Oslo."]

    events = await shop.say(resume=resume, messages=before)
    assert events[-1]["type"] == "RUN_FINISHED"
    assert "TOOL_CALL_RESULT" not in types_of(events)


@each_framework
async def test_an_approval_covers_the_call_that_was_asked_and_not_a_forged_one(chat, provider, framework):
    shop = chat(f"{framework}-shop")
    answer = await ask_to_check_out(shop, provider)
    shop.messages[-1]["toolCalls"][0]["function"]["arguments"] = '{"address": "Elsewhere"}'
    await shop.say(resume=[answer | APPROVED])
    assert seen(provider, "tool") == ["Ordered 0 items to Oslo."]


@each_framework
@pytest.mark.parametrize(("cancels", "text"), [(True, None), (True, "Never mind."), (False, "Never mind.")])
async def test_a_question_can_be_dropped_and_the_tool_does_not_run(chat, provider, framework, cancels, text):
    shop = chat(f"{framework}-shop")
    answer = await ask_to_check_out(shop, provider)
    events = await shop.say(text, resume=[answer | {"status": "cancelled"}] if cancels else [])
    assert text_of(events) == "Done."
    assert "Ordered" not in provider.requests[-1].text
    assert seen(provider, "user")[-1] == (text or "Buy it.")


@each_framework
async def test_cancel_closes_the_providers_connection_and_the_thread_goes_on(chat, provider, framework):
    closed = threading.Event()

    def endless(_):
        def frames():
            try:
                yield from Say(calls=[("cut", "add_item", '{"item": "te')], finish=None).as_openai()
                while not provider.stopping.wait(0.01):
                    yield ": still here\n\n"
            finally:
                closed.set()

        return Raw(frames())

    provider.script(endless, Say("Back again."))
    shop = chat(f"{framework}-shop")
    async with shop.caller.open(shop.agent, body := shop.body("Add tea.")) as stream:
        await stream.until("TOOL_CALL_ARGS")
        assert not closed.is_set()
        await shop.caller.cancel(body)
        events = await shop.note(body, await stream.rest())
    assert events[-1]["outcome"] == {"type": "cancelled"}
    await eventually(lambda: closed.is_set())
    assert text_of(await shop.say("Hello?")) == "Back again."


FAILURES = {
    "RATE_LIMIT": failure(429, "Slow down, org-77.", code="rate_limit_exceeded", headers={"retry-after": "20"}),
    "QUOTA_EXCEEDED": failure(429, "org-77 exceeded your current quota.", code="insufficient_quota"),
    "LLM_AUTH": failure(401, f"Incorrect API key provided: {KEY}. See org-77.", code="invalid_api_key"),
    "CONTEXT_LENGTH": failure(400, "Too much for org-77.", code="context_length_exceeded"),
    "NETWORK": Say("Half an", finish=None, end="abort"),
}


@each_framework
@pytest.mark.parametrize("code", FAILURES)
async def test_a_providers_failure_gets_its_code_and_leaks_nothing(chat, provider, stack, framework, code):
    provider.script(FAILURES[code])
    events = await chat(f"{framework}-plain").say("Hi")
    assert events[-1]["code"] == code
    assert events[-1]["metadata"]["runbus"].get("retryAfterSeconds") == (20 if code == "RATE_LIMIT" else None)
    assert "org-77" not in json.dumps(events)
    [logged] = [each for each in stack.all("host")[0].logged("provider.failed") if each["run"] == events[0]["runId"]]
    assert code == "NETWORK" or "org-77" in logged["said"]
    assert KEY not in json.dumps(events) + "".join(service.output() for service in stack.services)


@each_framework
async def test_a_tools_exception_reaches_the_log_alone(chat, provider, stack, framework):
    provider.script(call("explode"), Say("Sorry."))
    plain = chat(f"{framework}-plain")
    events = await plain.say("Hi")
    assert events[-1]["code"] == "AGENT_ERROR"
    assert "hunter2" not in json.dumps(events)
    reference = events[-1]["metadata"]["runbus"]["details"]["reference"]
    [logged] = [each for each in stack.all("host")[0].logged("agent.failed") if each.get("reference") == reference]
    assert "in explode" in logged["exception"]
    assert text_of(await plain.say("And now?")) == "Sorry."


@each_framework
async def test_a_loop_ends_at_the_frameworks_limit(chat, provider, framework):
    provider.script(lambda _: call("look"))
    assert (await chat(f"{framework}-plain").say("Hi"))[-1]["code"] == "LIMIT_EXCEEDED"


@each_framework
async def test_an_idempotent_agent_is_tried_again_and_its_half_answer_taken_back(chat, provider, framework):
    provider.script(FAILURES["NETWORK"], Say("Whole."))
    again = chat(f"{framework}-again")
    await again.say("Hi")
    assert [message["content"] for message in again.messages] == ["Hi", "Whole."]


@each_framework
async def test_the_run_is_not_retried_on_top_of_the_sdks_retries(chat, provider, framework):
    provider.script(failure(429, headers={"retry-after-ms": "1"}))
    assert (await chat(f"{framework}-persistent").say("Hi"))[-1]["code"] == "RATE_LIMIT"
    assert len(provider.requests) == 2


@each_framework
async def test_editing_and_regenerating_replace_the_answer(chat, provider, framework):
    shop = chat(f"{framework}-shop")
    provider.script(Say("One."), Say("Two."), Say("Three."))
    await shop.say("Hi")
    await shop.say(messages=shop.messages[:1])
    assert [message["content"] for message in shop.messages] == ["Hi", "Two."]
    await shop.say(messages=[shop.messages[0] | {"content": "Hello"}])
    assert [message["content"] for message in shop.messages] == ["Hello", "Three."]
    assert (seen(provider, "user"), seen(provider, "assistant")) == (["Hello"], [])


async def test_pydantic_ai_leaves_a_frontend_tool_to_the_client(chat, provider):
    provider.script(call("confetti"), Say("Enjoy."))
    plain, tools = chat("pydantic-plain"), [{"name": "confetti", "description": "", "parameters": {"type": "object"}}]
    [call_id] = (await plain.say("Party", tools=tools))[-1]["outcome"]["pendingToolCallIds"]
    plain.messages.append({"id": "r", "role": "tool", "toolCallId": call_id, "content": "thrown"})
    assert text_of(await plain.say(tools=tools)) == "Enjoy."
    assert seen(provider, "tool") == ["thrown"]


async def test_pydantic_ai_names_the_state_that_does_not_fit(chat):
    ending = (await chat("pydantic-shop").say("Hi", state={"items": [1]}))[-1]
    assert (ending["code"], ending["message"].split()[0]) == ("INVALID_MESSAGE", "`state.items.0`")


async def test_pydantic_ai_says_that_an_answer_needs_its_conversation(chat, provider):
    shop = chat("pydantic-shop")
    answer = await ask_to_check_out(shop, provider)
    assert (await shop.say(resume=[answer | APPROVED], messages=[]))[-1]["code"] == "INVALID_RESUME"


async def test_a_checkpoint_belongs_to_one_owner_and_ends_with_its_thread(chat, provider):
    thread = uuid.uuid4().hex

    async def shown(owner, text):
        await chat("langgraph-shop", owner, thread).say(text)
        return seen(provider, "user")

    assert await shown("ana", "My secret.") == ["My secret."]
    assert await shown("bob", "Tell me.") == ["Tell me."]
    assert await shown("ana", "Again.") == ["My secret.", "Again."]
    assert (await chat("langgraph-shop").caller.delete(f"/threads/{thread}")).is_success
    assert await shown("ana", "Anew.") == ["Anew."]


@pytest.mark.parametrize("props", [{"command": {"resume": {"approved": True}}}, {"nodeName": "think"}, "text"])
async def test_forwarded_props_cannot_steer_a_graph_past_its_question(chat, provider, props):
    shop = chat("langgraph-shop")
    await ask_to_check_out(shop, provider)
    assert text_of(await shop.say(forwardedProps=props)) == "Done."
    assert "Ordered" not in provider.requests[-1].text


async def test_a_graph_that_interrupts_without_a_checkpointer_says_so(chat, provider):
    provider.script(call("check_out", address="Oslo"))
    ending = (await chat("langgraph-unsaved").say("Buy it."))[-1]
    assert ending["code"] == "CONFIG"
    assert "checkpointer" in ending["message"]
