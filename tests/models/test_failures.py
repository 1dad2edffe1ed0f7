import json
from types import SimpleNamespace

import anyio
import pytest

from runbus.models import Endpoint, Model, caller
from runbus.models.breaker import Breaker
from runbus.testing import run_agent
from tests.models.asking import ask, events_of, notices
from tests.models.failure_cases import MISSED_BY_SDKS, OVERLOADED, RAISED_IN_STREAM, REFUSALS, Case
from tests.models.fake_provider import Raw, Say, failure
from tests.stack.processes import ROOT

REPORTED = ROOT.parent / "shared/provider-errors.jsonl"
TWENTY_TOKENS = " ".join(["half"] * 20)


@pytest.fixture
def waits(monkeypatch):
    """The default delays, noted instead of slept."""
    noted = []

    async def sleep(seconds):
        noted.append(seconds)

    monkeypatch.delenv("RUNBUS_MODEL_RETRY_DELAY")
    monkeypatch.setattr(caller, "anyio", SimpleNamespace(sleep=sleep))
    return noted


def with_fallback(spare, **options):
    spare.script(Say("From the spare."))
    return Model("openai:m", fallbacks=[Endpoint("anthropic:spare", base_url=spare.url)], **options)


async def assert_ends_the_run(case, provider, monkeypatch):
    provider.script(case.reply)
    with monkeypatch.context() as patch:
        if case.reply.end == "stall":
            patch.setenv("RUNBUS_MODEL_STALL_TIMEOUT", "0.05")
        outcome = await ask(Model(f"{case.provider}:m", retries=0))
    case.check(outcome.error)
    assert [message["role"] for message in outcome.messages] == ["user"]
    return outcome.error


@pytest.mark.parametrize("case", REFUSALS + RAISED_IN_STREAM + MISSED_BY_SDKS, ids=str)
async def test_each_failure_ends_the_run_with_its_code(provider, monkeypatch, case):
    await assert_ends_the_run(case, provider, monkeypatch)


@pytest.mark.skipif(not REPORTED.exists(), reason="the collection of publicly reported failures is not in the project")
async def test_each_publicly_reported_failure_ends_the_run_with_its_code(provider, monkeypatch):
    for row in map(json.loads, REPORTED.read_text().splitlines()):
        expected = row["expect"]
        case = Case(
            row["name"],
            expected["code"],
            Raw(row["body"], row["status"], row["headers"], row.get("end", "close")),
            expected["retry_after_seconds"],
            row.get("must_not_leak", ()),
            "anthropic" if row["api"] == "anthropic-messages" else "openai",
        )
        assert (await assert_ends_the_run(case, provider, monkeypatch)).retryable == expected["retryable"]


async def test_five_retries_double_from_one_second_and_the_run_adds_none(provider, waits, name):
    provider.script(failure(503))
    outcome = await run_agent(Model(name).stream, "Hi", options={"resumable": True, "attempts": 3})
    assert outcome.error.code == "PROVIDER_UNAVAILABLE"
    assert len(provider.requests) == 6
    assert all(0.75 * most <= wait <= most for wait, most in zip(waits, [1, 2, 4, 8, 16], strict=True))
    assert [(notice["retry"], notice["delaySeconds"]) for notice in notices(outcome, "runbus.retry")] == [
        (number, round(wait, 3)) for number, wait in enumerate(waits, 1)
    ]


async def test_a_hint_is_obeyed_up_to_two_minutes(provider, waits):
    provider.script(failure(429, headers={"retry-after": "120"}), Say("At last."))
    assert (await ask(Model("openai:m"))).text == "At last."
    assert waits == [120]


async def test_a_longer_hint_goes_to_the_caller_or_the_fallback_at_once(provider, spare, waits):
    provider.script(failure(429, headers={"retry-after": "121"}))
    assert (await ask(Model("openai:m"))).error.retry_after_seconds == 121
    assert (await ask(with_fallback(spare))).text == "From the spare."
    assert (waits, len(provider.requests)) == ([], 2)


async def test_spent_quota_is_not_retried(provider):
    provider.script(failure(429, code="insufficient_quota"))
    assert (await ask(Model("openai:m"))).error.code == "QUOTA_EXCEEDED"
    assert len(provider.requests) == 1


async def test_cancelling_ends_the_wait(provider, monkeypatch):
    provider.script(failure(429, headers={"retry-after": "119"}))

    async def agent(run):
        with anyio.CancelScope() as scope:

            async def cancel_and_sleep(seconds):
                scope.cancel()
                await anyio.sleep(seconds)

            monkeypatch.setattr(caller, "anyio", SimpleNamespace(sleep=cancel_and_sleep))
            await Model("openai:m").stream(run)
        return scope.cancelled_caught

    assert (await run_agent(agent, "Hi")).result is True
    assert len(provider.requests) == 1


async def test_an_overload_before_any_text_is_retried_with_nothing_to_take_back(provider):
    provider.script(Raw(OVERLOADED), Say("Fine."))
    outcome = await ask(Model("anthropic:m"))
    assert outcome.text == "Fine."
    assert not events_of(outcome, "MESSAGES_SNAPSHOT")


@pytest.mark.parametrize("end", ["close", "abort"])
async def test_a_broken_answer_is_rolled_back_and_never_spliced(provider, name, end):
    provider.script(Say(TWENTY_TOKENS, reasoning="Hmm.", finish=None, end=end), Say("A whole answer."))
    outcome = await ask(Model(name))
    assert events_of(outcome, "MESSAGES_SNAPSHOT")
    assert [message["content"] for message in outcome.messages] == ["Hi", "A whole answer."]


async def test_a_stall_inside_tool_arguments_is_retryable_and_leaves_no_call(provider, monkeypatch, name):
    monkeypatch.setenv("RUNBUS_MODEL_STALL_TIMEOUT", "0.05")
    provider.script(Say(calls=[("c1", "refund", '{"amount": 1')], finish=None, end="stall"))
    outcome = await ask(Model(name, retries=0))
    assert (outcome.error.code, outcome.error.retryable) == ("NETWORK", True)
    assert [message["role"] for message in outcome.messages] == ["user"]


async def test_a_model_that_never_begins_times_out(provider, monkeypatch):
    monkeypatch.setenv("RUNBUS_MODEL_OUTPUT_TIMEOUT", "0.05")
    provider.script(Raw(": processing\n\n", end="stall"))
    assert (await ask(Model("openai:m", retries=0))).error.code == "NETWORK"


async def test_a_connection_cut_after_the_finish_reason_loses_nothing(provider, name):
    provider.script(Say("Whole.", end="abort"))
    assert (await ask(Model(name, retries=0))).text == "Whole."


@pytest.mark.parametrize("frame", ["{oops", "7", '{"choices":[{"delta":{"content":7}}]}', '{"choices":"x"}'])
async def test_a_malformed_frame_is_the_providers_failure(provider, frame):
    provider.script(Raw(f"data: {frame}\n\n"))
    assert (await ask(Model("openai:m", retries=0))).error.code == "PROVIDER_UNAVAILABLE"


async def test_the_fallback_replaces_a_broken_answer_and_the_dead_model_is_then_skipped(provider, spare):
    provider.script(Say(TWENTY_TOKENS, finish=None, end="abort"))
    model = with_fallback(spare, retries=1)
    for _ in range(3):
        outcome = await ask(model)
        assert [message["content"] for message in outcome.messages] == ["Hi", "From the spare."]
        assert outcome.result["model"] == "anthropic:spare"
    assert len(provider.requests) == 2


async def test_after_a_pause_one_request_probes_and_success_brings_the_model_back(provider, spare, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(Breaker.__init__, "__defaults__", (lambda: now[0],))
    provider.script(failure(503), failure(503), failure(503), Say("Back."))
    model = with_fallback(spare, retries=1)
    seen = []
    for now[0] in (0, 29, 31, 32, 62, 62):
        seen.append(((await ask(model)).text == "Back.", len(provider.requests)))
    assert seen == [(False, 2), (False, 2), (False, 3), (False, 3), (True, 4), (True, 5)]


async def test_a_refused_request_opens_no_breaker(provider, spare):
    provider.script(failure(400), Say("Still here."))
    model = with_fallback(spare)
    assert [(await ask(model)).text for _ in range(2)] == ["From the spare.", "Still here."]


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize("quoted", ["overloaded", "rate limit", "invalid api key"])
async def test_a_refusal_that_quotes_one_users_words_takes_the_model_from_nobody_else(provider, spare, status, quoted):
    provider.script(failure(status, f"Unexpected value: '{quoted}'."), Say("Still here."))
    model = with_fallback(spare, retries=0)
    assert [(await ask(model, said)).text for said in (quoted, "Hi")] == ["From the spare.", "Still here."]


async def test_filtered_content_is_not_taken_to_another_model(provider, spare):
    provider.script(Say("Well", finish="content_filter"))
    assert (await ask(with_fallback(spare))).error.code == "CONTENT_FILTERED"
    assert spare.requests == []


async def test_when_all_fail_the_first_failure_is_raised(provider, spare):
    model = with_fallback(spare, retries=0)
    provider.script(failure(429))
    spare.script(failure(401))
    assert (await ask(model)).error.code == "RATE_LIMIT"
