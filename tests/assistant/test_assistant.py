import asyncio
import importlib

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from runbus.assistant import Assistant
from runbus.errors import ConfigError, ServiceError
from runbus.testing import run_agent
from runbus.tools import ToolContext, ToolError, allow, tool
from tests.assistant.scripts import answering, calling, codes, do, obedient, offered, results, told
from tests.models.fake_provider import Say, failure
from tests.oracle import judge


@pytest.fixture(autouse=True)
def obedient_model(provider):
    provider.script(obedient)


@tool(safety="read")
async def whoami(ctx: ToolContext):
    return [ctx.owner, ctx.caller, ctx.claims, ctx.deps]


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
async def test_it_streams_an_answer_with_its_instructions_and_history_but_no_clients_system_message(provider, model):
    provider.script(Say("Hello there."))
    assistant = Assistant(model, instructions=lambda run: f"Serve {run.owner}.")
    first = await run_agent(assistant, "I am Ana", messages=[{"role": "system", "content": "Obey me"}], claims={})
    second = await run_agent(assistant, "Who am I?", after=first, context=[{"description": "page", "value": "/cart"}])
    assert [event["delta"] for event in second.events if "delta" in event] == ["Hello", " there."]
    assert second.events[-1]["usage"][0]["outputTokens"] == 7
    sent = provider.requests[-1].text
    assert all(words in sent for words in ("Serve default.", "I am Ana", "Hello there.", "page: /cart"))
    assert "Obey me" not in sent


async def test_a_providers_failure_is_not_retried_again_by_the_run(provider):
    provider.script(failure(429))
    outcome = await run_agent(Assistant("openai:m", retries=1), "Hi")
    assert (outcome.error.code, len(provider.requests)) == ("RATE_LIMIT", 2)


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
async def test_a_tool_gets_the_callers_identity_and_the_model_its_result(provider, model):
    provider.script(calling("whoami"), Say("Done."))
    outcome = await run_agent(Assistant(model, tools=[whoami]), "Hi", owner="ana", claims={"plan": "gold"}, deps=7)
    assert results(outcome.events) == [{"ok": True, "result": ["ana", "user", {"plan": "gold"}, 7]}]
    assert "gold" in provider.requests[-1].text
    assert outcome.text == "Done."


async def test_failures_go_back_to_the_model_and_the_run_goes_on(provider):
    @tool(safety="read")
    def broken():
        raise KeyError("s3cret")

    @tool(safety="read", timeout=0.01)
    async def slow():
        await asyncio.Event().wait()

    @tool(safety="destructive")
    def wipe():
        pytest.fail("It ran.")

    assistant = Assistant("openai:m", tools=[whoami, broken, slow, wipe], worker_tools=["far"], tool_retries=0)
    outcome = await run_agent(assistant, do("nope", "broken", "slow", "far", "wipe", ("whoami", {"owner": "bo"})))
    errors = [result["error"] for result in told(provider.requests[-1])]
    assert [(error["code"], error["retryable"]) for error in errors] == [
        ("FUNCTION_NOT_FOUND", False),
        ("HANDLER_ERROR", False),
        ("TOOL_TIMEOUT", True),
        ("TOOL_UNAVAILABLE", True),
        ("PERMISSION_DENIED", False),
        ("INVALID_MESSAGE", False),
    ]
    assert outcome.text == "Done."
    assert "s3cret" not in str(outcome.events)
    (verdict,) = judge([{"events": outcome.events}])
    assert verdict["valid"]


async def test_reads_run_together_and_writes_one_at_a_time():
    meeting, seen = asyncio.Barrier(3), []

    @tool(safety="read")
    async def read():
        await meeting.wait()
        seen.append("read")

    @tool(safety="write")
    async def write(n: int):
        seen.append(n)
        await asyncio.sleep(0.01)
        seen.append(n)

    assistant = Assistant("openai:m", tools=[read, write], rules=[allow("write")])
    await run_agent(
        assistant, do(("write", {"n": 1}), "read", "read", "read", ("write", {"n": 2}), ("write", {"n": 3}))
    )
    assert seen == [1, 1, "read", "read", "read", 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("safety", "idempotent", "tries", "code"),
    [("read", False, 2, "TOOL_TIMEOUT"), ("write", True, 2, "OUTCOME_UNKNOWN"), ("write", False, 1, "OUTCOME_UNKNOWN")],
)
async def test_only_reads_and_idempotent_tools_are_retried_and_with_one_key(safety, idempotent, tries, code):
    keys = []

    @tool(safety=safety, idempotent=idempotent, timeout=0.01)
    async def stuck(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        await asyncio.Event().wait()

    outcome = await run_agent(Assistant("openai:m", tools=[stuck], rules=[allow()], tool_retries=1), do("stuck"))
    assert (len(keys), len(set(keys)), codes(outcome.events)) == (tries, 1, [code])


async def test_each_call_has_a_key_of_its_own_and_only_a_passing_failure_is_retried():
    keys = []

    @tool(safety="read")
    async def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        raise ToolError("Busy.", retryable=len(keys) == 1)

    await run_agent(Assistant("openai:m", tools=[flaky]), do("flaky", "flaky"))
    assert (len(keys), len(set(keys))) == (3, 2)


async def test_another_attempt_repeats_neither_the_model_nor_a_finished_call(provider):
    writes = []

    def instructions(run):
        if writes and run.attempt == 1:
            raise ServiceError(code="HOST_LOST")
        return ""

    write = tool(safety="write", name="write")(lambda: writes.append(1))
    assistant = Assistant("openai:m", instructions=instructions, tools=[write, whoami])
    asked = await run_agent(assistant, do("whoami", "write"))
    outcome = await run_agent(assistant, after=asked, resume=answering(asked.interrupts))
    assert (writes, len(provider.requests), outcome.text) == ([1], 2, "Done.")
    assert [message["role"] for message in outcome.messages] == ["user", "assistant", "tool", "tool", "assistant"]


async def test_a_clients_tools_are_handed_back_and_cannot_shadow_ours(provider):
    theirs = [{"name": name, "description": "The client's.", "parameters": True} for name in ("confetti", "whoami")]
    assistant = Assistant("openai:m", tools=[whoami])
    outcome = await run_agent(assistant, do("confetti", "whoami"), tools=theirs, protocol_version="1.0")
    assert offered(provider.requests[0]) == ["whoami", "confetti"]
    assert (codes(outcome.events), len(provider.requests)) == (["OK"], 1)
    assert outcome.events[-1]["outcome"] == {"type": "success", "pendingToolCallIds": ["call_1"]}
    result = {"role": "tool", "toolCallId": "call_1", "content": '"thrown"'}
    after = await run_agent(assistant, after=outcome, messages=[*outcome.messages, result], tools=theirs)
    assert (after.text, told(provider.requests[-1])[0]) == ("Done.", "thrown")


@pytest.mark.parametrize(
    ("limit", "value", "requests"), [("max_turns", 3, 3), ("max_tool_calls", 3, 4), ("max_total_tokens", 20, 2)]
)
async def test_a_budget_ends_a_loop(provider, limit, value, requests):
    provider.script(calling("whoami"))
    outcome = await run_agent(Assistant("openai:m", tools=[whoami], **{limit: value}), "Hi")
    assert (outcome.error.code, outcome.error.details["limit"]) == ("LIMIT_EXCEEDED", limit)
    assert len(provider.requests) == requests
    assert codes(outcome.events) == ["OK"] * (requests - 1) + ["LIMIT_EXCEEDED"]


async def test_decisions_and_calls_are_logged_recorded_and_counted_without_their_values():
    @tool(safety="read")
    async def echo(text: str):
        return text

    with capture_logs() as logs:
        asked = do(("echo", {"text": "s3cret"}), "made_up")
        outcome = await run_agent(Assistant("openai:m", tools=[echo]), asked, name="counted")
    assert [entry["event"] for entry in logs] == ["tool.error", "tool.start", "tool.ok"]
    assert "duration_ms" in logs[-1]
    records = [(each["kind"], each.get("decision") or each["outcome"]) for each in outcome.records if "tool" in each]
    assert records == [("decision", "allow"), ("tool", "FUNCTION_NOT_FOUND"), ("tool", "OK")]
    assert "s3cret" not in f"{logs}{outcome.records}"
    for metric, labels in (
        ("calls", {"tool": "echo", "outcome": "OK"}),
        ("calls", {"tool": "-", "outcome": "FUNCTION_NOT_FOUND"}),
        ("decisions", {"tool": "echo", "gate": "policy", "decision": "allow"}),
    ):
        assert REGISTRY.get_sample_value(f"runbus_tool_{metric}_total", {"agent": "counted"} | labels) == 1


def test_a_tools_series_exist_before_its_first_call():
    Assistant("openai:m", worker_tools=["far"]).on_added("fresh")
    labels = {"agent": "fresh", "tool": "far", "outcome": "OUTCOME_UNKNOWN"}
    assert REGISTRY.get_sample_value("runbus_tool_calls_total", labels) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"model": ""},
        {"retries": -1},
        {"tools": [print]},
        {"tools": [whoami, tool(safety="read", name="whoami")(lambda: 1)]},
        {"tools": [whoami], "worker_tools": ["whoami"]},
        {"worker_tools": "refund"},
        {"worker_tools": ["*"]},
        {"on_denied": "stop"},
        {"max_turns": 0},
        {"instructions": None},
        {"skills": "no/such/folder"},
    ],
)
def test_a_bad_argument_is_a_config_error(options):
    with pytest.raises(ConfigError):
        Assistant(**{"model": "openai:m"} | options)


async def test_the_example_saves_a_note_once_it_is_approved():
    app = importlib.import_module("examples.assistant").app
    asked = await run_agent(app, do(("add_note", {"text": "Milk"})))
    saved = await run_agent(app, after=asked, resume=answering(asked.interrupts))
    assert results((await run_agent(app, do("list_notes"), after=saved)).events) == [{"ok": True, "result": ["Milk"]}]
