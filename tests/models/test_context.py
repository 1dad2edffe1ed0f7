"""The fake provider refuses a malformed or overlong history, so an answer shows that the request was neither."""

import random

import pytest

from runbus.models import Endpoint, Model
from tests.models.asking import ask, conversation, user
from tests.models.fake_provider import KEY, Say, failure


@pytest.fixture(autouse=True)
def summariser(provider):
    provider.script(lambda request: Say("THE GIST" if request.is_summary else "The answer."))


def called(call_id, result, arguments="{}"):
    call = {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return [
        {"id": f"a-{call_id}", "role": "assistant", "toolCalls": [call]},
        {"id": f"t-{call_id}", "role": "tool", "toolCallId": call_id, "content": result},
    ]


def summaries(provider):
    return sum(request.is_summary for request in provider.requests)


async def test_below_four_fifths_of_the_window_nothing_is_summarised(provider):
    await ask(Model(Endpoint("openai:m", context_window=2000)), conversation(14))
    assert [len(request.body["messages"]) for request in provider.requests] == [29]


async def test_above_it_old_turns_become_a_summary_and_the_thread_stays_whole(provider, name):
    history = conversation(18)
    outcome = await ask(Model(Endpoint(name, context_window=2000)), history)
    *summarising, asked = provider.requests
    assert all(kept in asked.text for kept in ("THE GIST", "Question 17.", "Reply 17.", "The last question"))
    assert "Question 0." not in asked.text
    assert all(f"Question {n}." in "".join(request.text for request in provider.requests) for n in range(18))
    assert all(request.is_summary for request in summarising)
    assert outcome.messages[:-1] == history
    assert outcome.messages[-1]["content"] == "The answer."


async def test_the_summary_is_used_again_until_a_message_under_it_changes(provider):
    model = Model(Endpoint("openai:m", context_window=2000))
    first = await ask(model, conversation(18))
    made = summaries(provider)
    later = [*first.messages, user("And then?", "later")]
    await ask(model, later, after=first)
    assert summaries(provider) == made
    assert "THE GIST" in provider.requests[-1].text
    await ask(model, [user("An edited first question.", "u0"), *later[1:]], after=first)
    assert summaries(provider) > made


async def test_a_window_far_smaller_than_assumed_is_found_by_overflow(provider, name):
    provider.window = 600
    assert (await ask(Model(name), conversation(40))).text == "The answer."
    assert "The last question" in provider.requests[-1].text


async def test_one_huge_tool_result_keeps_its_two_ends(provider, name):
    provider.window = 2000
    history = [user("Read the log."), *called("c1", f"FIRST {'x' * 500_000} LAST")]
    assert (await ask(Model(Endpoint(name, context_window=2000)), history)).text == "The answer."
    (request,) = provider.requests
    assert all(kept in request.text for kept in ("Read the log.", "FIRST", "characters left out", "LAST"))


async def test_a_long_tool_loop_keeps_its_question_and_whole_pairs(provider, name):
    history = [user("Find the cheapest."), *(it for n in range(30) for it in called(f"c{n}", f"price-{n} " * 30))]
    assert (await ask(Model(Endpoint(name, context_window=2000)), history)).text == "The answer."
    asked = provider.requests[-1].text
    assert all(kept in asked for kept in ("THE GIST", "Find the cheapest.", "price-29"))
    assert "price-0" not in asked


async def test_context_length_comes_only_when_nothing_more_can_go(provider):
    provider.window = 600
    outcome = await ask(Model("openai:m"), [*conversation(3)[:-1], user("word " * 2000, "huge")])
    assert (outcome.error.code, outcome.error.action) == ("CONTEXT_LENGTH", "shorten")
    assert "Reply 2." not in provider.requests[-1].text


async def test_a_provider_that_refuses_everything_is_not_asked_for_ever(provider):
    provider.script(failure(400, code="context_length_exceeded"))
    assert (await ask(Model("openai:m"), conversation(200))).error.code == "CONTEXT_LENGTH"
    assert len(provider.requests) < 20


def wreckage(rng):
    ids = ["c1", "c2", "functions.x:0", "long" * 20, ""]
    for number in range(rng.randrange(10)):
        role = rng.choice(["user", "assistant", "assistant", "tool", "reasoning"])
        message = {"id": f"m{number}", "role": role, "content": rng.choice(["", " \n", "words"])}
        if role == "tool":
            message["toolCallId"] = rng.choice(ids)
        if role == "assistant":
            cut = rng.choice(["", '{"id": ', "[1]", '{"id": 1}'])
            message["toolCalls"] = [
                called(rng.choice(ids), "", cut)[0]["toolCalls"][0] for _ in range(rng.randrange(3))
            ]
        yield message


@pytest.mark.parametrize("name", ["openai:m", "anthropic:m", "mistral:m"])
async def test_any_history_that_a_failed_run_leaves_makes_an_accepted_request(provider, name):
    model, rng = Model(Endpoint(name, api_key=KEY)), random.Random(7)
    for _ in range(60):
        history = list(wreckage(rng))
        assert (await ask(model, messages=history)).error is None, history


async def test_a_call_with_no_result_is_said_to_have_an_unknown_outcome(provider, name):
    await ask(Model(name), [user("Refund it."), called("c1", "")[0], user("Did it work?", "u2")])
    assert "OUTCOME_UNKNOWN" in provider.requests[0].text
