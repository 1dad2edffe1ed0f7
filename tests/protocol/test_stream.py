"""What Stream, Expander and patches promise beyond agreeing with the official client."""

import copy
import json
import random
import tracemalloc

import pytest

from runbus.errors import ProtocolError, VerificationError
from runbus.protocol import Expander, StateDelta, StepStarted, Stream, apply_patch, diff_state, encode, parse_input
from tests.protocol.generators import FINISH, START, event, json_value, operation

QUESTION = {"id": "q", "role": "user", "content": "?"}
TEXT = {"type": "TEXT_MESSAGE_START", "messageId": "m"}
TOKEN = {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "x"}


def running(*events, messages=(), state=None):
    stream = Stream(messages, state)
    for each in (START, *events):
        stream.feed(encode(each))
    return stream


def patch_event(*operations):
    return encode(StateDelta(delta=list(operations)))


def test_a_batch_stops_at_the_first_refusal_which_names_rule_event_and_id():
    stream = running(TEXT)
    taken, refusal = stream.feed_all([encode(each) for each in (TOKEN, TOKEN, TOKEN | {"messageId": "n"}, TOKEN)])
    assert (taken, refusal.code) == (2, "PROTOCOL_VIOLATION")
    assert refusal.details == {"rule": "not-open", "event": "TEXT_MESSAGE_CONTENT", "id": "n"}
    assert stream.messages[0]["content"] == "xx"


@pytest.mark.parametrize(
    ("data", "rule"),
    [
        (b"?", "invalid-json"),
        (encode(TOKEN)[:-1] + b',"new":' + b"[" * 200 + b"]" * 200 + b"}", "invalid-json"),
        (encode(TOKEN | {"metadata": None}), "invalid-event"),
        (encode(TOKEN | {"subagentRunId": "s"}), "wrong-owner"),
        (encode(TOKEN | {"type": "TEXT_MESSAGE_CHUNK"}), "chunk-unexpanded"),
    ],
    ids=lambda _: "",
)
def test_a_batch_is_checked_as_strictly_as_single_events(data, rule):
    taken, refusal = running(TEXT).feed_all([data])
    assert (taken, refusal.details["rule"]) == (0, rule)


def test_no_token_is_taken_after_the_ending():
    stream = running(TEXT, {"type": "RUN_ERROR", "message": "m"})
    assert stream.feed_all([encode(TOKEN)])[1].rule == "run-ended"
    assert stream.ended
    assert stream.closers() == []


def test_only_steps_may_be_open_at_rest():
    stream = running({"type": "STEP_STARTED", "stepName": "s"})
    assert stream.at_rest
    assert stream.open_steps() == [StepStarted(step_name="s")]
    stream.feed(encode(TEXT))
    assert not stream.at_rest
    assert [closer.type for closer in stream.closers()] == ["TEXT_MESSAGE_END", "STEP_FINISHED"]


def test_messages_and_state_that_were_read_are_never_changed():
    rng = random.Random(1)
    for _ in range(30):
        stream, seen = running(), []
        for _ in range(60):
            stream.feed_all([encode(event(rng))])
            seen.append((view := (stream.messages, stream.state), copy.deepcopy(view)))
        assert all(view == kept for view, kept in seen)


def test_a_rollback_sends_only_what_is_needed():
    def types(stream):
        return [json.loads(data)["type"] for data in stream.rollback([QUESTION], None)]

    activity = {"type": "ACTIVITY_SNAPSHOT", "messageId": "a", "activityType": "p", "content": {}}
    assert types(running(messages=[QUESTION])) == []
    assert types(running(messages=[QUESTION], state={"n": 1})) == ["STATE_SNAPSHOT"]
    assert types(running(TEXT, messages=[QUESTION])) == ["TEXT_MESSAGE_END", "MESSAGES_SNAPSHOT"]
    assert types(running(activity, messages=[QUESTION])) == ["MESSAGES_SNAPSHOT"] * 2


def test_any_history_that_a_request_may_have_can_be_continued_and_restored():
    answer = {"id": "m", "role": "assistant"}
    newer = {"id": "n", "role": "robot", "toolCalls": 3}
    history = [answer | {"content": None, "toolCalls": None, "metadata": None}, newer, {"id": [], "role": "robot"}]
    parse_input({"threadId": "t", "runId": "r", "messages": history})
    call = {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "f", "parentMessageId": "m"}
    stream = running(TEXT | {"metadata": {"a": 1}}, TOKEN, call, messages=history)
    assert stream.feed_all([*stream.rollback(history, None), encode(FINISH)])[1] is None
    assert stream.messages == [answer, newer]


def test_a_patch_applies_whole_or_not_at_all():
    rng, refused = random.Random(1), 0
    for _ in range(300):
        first = expected = {"a": json_value(rng), "b": [json_value(rng)]}
        untouched = copy.deepcopy(first)
        stream = running(state=first)
        for _ in range(20):
            patch = [operation(rng) for _ in range(rng.randrange(1, 4))]
            if stream.feed_all([patch_event(*patch)])[1]:
                refused += 1
            else:
                expected = apply_patch(expected, patch)
        assert stream.state == expected
        assert first == untouched
    assert 1000 < refused < 5500


def test_small_patches_do_not_copy_a_large_state():
    stream = running(state={"rows": list(range(200_000))})
    patch = patch_event({"op": "replace", "path": "/rows/7", "value": 0})
    stream.feed(patch)
    tracemalloc.start()
    try:
        stream.feed(patch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ([{"op": "test", "path": "/n", "value": True}], "different"),
        ([{"op": "add", "path": "/__proto__", "value": 1}], "prototype"),
        ([{"op": "move", "from": "/list", "path": "/list/0"}], "into itself"),
        ([{"op": "add", "path": "/list/01", "value": 1}], "no '01'"),
        ([{"op": "copy", "from": "/list", "path": "/list/-"}] * 60, "at most"),
        ([{"op": "add", "path": "/list" + "/0" * depth, "value": [[]]} for depth in range(200)], "deeper"),
    ],
    ids=lambda _: "",
)
def test_a_patch_that_readers_could_not_follow_is_refused(patch, reason):
    with pytest.raises(VerificationError, match=reason):
        apply_patch({"n": 1, "list": ["x" * 1000, 2]}, patch)


def test_a_diff_is_one_operation_for_one_change():
    rows = [{"n": n} for n in range(50)]
    assert diff_state(rows, [*rows[:9], 0, *rows[9:]]).delta == [{"op": "add", "path": "/9", "value": 0}]
    assert diff_state(rows, rows[1:]).delta == [{"op": "remove", "path": "/0"}]
    assert diff_state([1, rows], [True, rows]).delta == [{"op": "replace", "path": "/0", "value": True}]
    assert diff_state({"__proto__": 1, "rows": rows}, {"__proto__": 2, "rows": rows}).type == "STATE_SNAPSHOT"


def test_a_diff_takes_any_string_and_the_deepest_state_that_can_be_sent():
    old = {"text": "\ud800" * 99}
    for added in ("\udc00", json.loads("[" * 126 + "]" * 126)):
        new = {"text": "".join(old["text"]), "added": added}
        stream = running({"type": "STATE_SNAPSHOT", "snapshot": old}, diff_state(old, new))
        assert stream.state == json.loads(encode(new))


def test_expansion_keeps_unknown_fields_and_a_refused_chunk_changes_nothing():
    expander, chunk = Expander(), {"type": "TEXT_MESSAGE_CHUNK"}
    assert not expander.lanes
    assert expander.feed(chunk | {"messageId": "m", "new": 1}) == [TEXT | {"role": "assistant", "new": 1}]
    for refused in ({"type": "TOOL_CALL_CHUNK"}, chunk | {"role": "user"}, chunk | {"messageId": []}):
        with pytest.raises(ProtocolError):
            expander.feed(refused)
    assert expander.feed(chunk | {"delta": "x", "new": 2}) == [TOKEN | {"new": 2}]
    assert expander.finish() == [{"type": "TEXT_MESSAGE_END", "messageId": "m"}]
    assert not expander.lanes
