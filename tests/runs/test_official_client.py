import json
import subprocess
from pathlib import Path

APPROVAL = {"interruptId": "q", "status": "resolved", "payload": {"approved": True}}


def converse(stack, agent, *turns):
    command = [
        "node",
        Path(__file__).with_name("official_client.mjs"),
        f"{stack.url}/api/v1/agents/{agent}",
        json.dumps(turns),
    ]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    outcomes = [json.loads(line) for line in output.splitlines()]
    assert [each["rejected"] for each in outcomes] == [None] * len(turns)
    return outcomes


def test_it_holds_a_conversation(stack):
    *_, last = converse(stack, "echo", {"say": "one"}, {"say": "two"})
    assert [each["content"] for each in last["messages"]] == ["one", "You said: one", "two", "You said: two"]


def test_it_gets_tool_calls_and_state(stack):
    [outcome] = converse(stack, "tool", {"say": "Weather?"})
    assert outcome["messages"][1]["toolCalls"][0]["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert outcome["state"] == {"city": "Oslo", "note": None, "log": ["x" * 200], "rain": True}


def test_it_gets_a_failure_with_its_code_and_can_go_on(stack):
    failed, fine = converse(
        stack, "script", {"say": "a", "forwardedProps": {"crash": "x"}}, {"forwardedProps": {"result": 7}}
    )
    assert (failed["error"], fine["error"], fine["result"]) == ("AGENT_ERROR", None, 7)


def test_its_stop_button_frees_the_thread_for_the_next_run(stack, tmp_path):
    stopped, following = converse(
        stack,
        "hold",
        {"say": "a", "stopAt": "TEXT_MESSAGE_CONTENT"},
        {"say": "b", "forwardedProps": {"gate": str(tmp_path)}},
    )
    assert (stopped["error"], following["error"]) == ("abort", None)


def test_an_answer_that_it_sends_again_after_a_failure_takes_effect_once(stack):
    _, failed, again, later = converse(
        stack,
        "approve",
        {"say": "refund"},
        {"runId": "answers", "resume": [APPROVAL], "forwardedProps": {"fail": True}},
        {"runId": "repeats", "resume": [APPROVAL]},
        {"say": "thanks"},
    )
    assert (failed["error"], again["error"], later["error"]) == ("AGENT_ERROR", None, None)
    assert (len(stack.journal("answers")), len(stack.journal("repeats"))) == (1, 0)
