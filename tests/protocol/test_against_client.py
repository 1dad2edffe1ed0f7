"""Random streams, judged by runbus and by the official client."""

import copy
import json
import os
import random

import msgspec

from runbus.protocol import Stream, diff_state, encode, judge
from tests import oracle
from tests.protocol.generators import FINISH, KEYS, START, event, history, json_value, mutated, places, played

SEED = int(os.environ.get("PROTOCOL_SEED", "1"))


def canonical(value):
    """Unlike Python's ==, this tells true from 1."""
    return json.dumps(value, sort_keys=True)


def comparable(messages):
    """A snapshot makes the client share one object among messages with the same id, so only the first is compared."""
    return [message["id"] for message in messages], {message["id"]: message for message in reversed(messages)}


def assert_client_holds(cases):
    """Each case is (starting messages, events, the messages and the state that they should leave)."""
    verdicts = oracle.judge([{"input": {"messages": start}, "events": events} for start, events, *_ in cases])
    for (start, events, messages, state), verdict in zip(cases, verdicts, strict=True):
        assert verdict["valid"], (start, events[: verdict["index"] + 1])
        assert comparable(verdict["messages"]) == comparable(messages), (start, events)
        assert canonical(verdict["state"]) == canonical(state), events


def test_dropping_refused_events_and_adding_the_closers_leaves_a_stream_that_the_client_reads_alike():
    rng, cases = random.Random(SEED), []
    for _ in range(300):
        start = history(rng)
        untouched = copy.deepcopy(start)
        stream, events = played(rng, start, rng.randrange(80))
        assert start == untouched
        batched = Stream(start)
        assert batched.feed_all([msgspec.Raw(encode(each)) for each in events]) == (len(events), None)
        assert (batched.messages, batched.state) == (stream.messages, stream.state)
        if not stream.ended:
            events += [*msgspec.to_builtins(stream.closers()), FINISH]
        cases.append((start, events, stream.messages, stream.state))
    assert_client_holds(cases)


def test_random_streams_with_chunks_are_refused_at_the_same_event():
    rng, streams = random.Random(SEED), []
    for _ in range(300):
        events, chunks = [START], rng.random() < 0.6
        for _ in range(rng.randrange(25)):
            candidate = event(rng, chunks)
            if judge([*events, candidate]).valid:
                events.append(candidate)
        events.append(event(rng, chunks))
        if judge(events).rule != "patch-failed":
            streams.append(events)
    verdicts = oracle.judge([{"events": events} for events in streams])
    for events, theirs in zip(streams, verdicts, strict=True):
        ours = judge(events)
        assert ours.index == theirs["index"], events
        assert comparable(ours.messages) == comparable(theirs["messages"]), events
    assert 50 < sum(verdict["valid"] for verdict in verdicts) < len(verdicts) - 50


def full_events():
    """Short valid streams whose last events, between them, have every field of every shape."""
    common = {"timestamp": 1, "rawEvent": 1, "metadata": {}}
    named = {"metadata": {}, "subagentRunId": "s", "encryptedValue": "e"}
    sources = [{"type": "data"}, {"type": "url"}, {"type": "file", "provider": "p"}]
    parts = [{"type": "text", "text": "x", "id": "p", "metadata": {}}] + [
        {"type": "image", "id": "p", "metadata": {}, "source": {**each, "value": "v", "mimeType": "m"}}
        for each in sources
    ]
    function = {"name": "f", "arguments": ""}
    call = {"id": "c", "type": "function", "function": function, "encryptedValue": "e", "metadata": {}}
    messages = [
        {"id": "1", "role": "system", "content": "x", "name": "n", **named},
        {"id": "2", "role": "user", "content": parts[:2], "name": "n", **named},
        {"id": "3", "role": "assistant", "content": "x", "name": "n", "toolCalls": [call], **named},
        {"id": "4", "role": "tool", "content": "x", "toolCallId": "c", "error": "e", **named},
        {"id": "5", "role": "reasoning", "content": "x", **named},
        {"id": "6", "role": "activity", "activityType": "p", "content": {}, "metadata": {}},
    ]
    run = {"threadId": "t", "runId": "r", "protocolVersion": "1.0", "parentRunId": "p"}
    run_input = run | {
        "messages": messages[2:3],
        "state": {},
        "forwardedProps": {},
        "tools": [{"name": "f", "description": "d", "parameters": {}, "metadata": {}}],
        "context": [{"description": "d", "value": "v"}],
        "resume": [{"interruptId": "i", "status": "resolved", "payload": 1, "metadata": {}}],
    }
    counts = ("input", "output", "total", "reasoning", "cachedInput", "cacheWriteInput")
    usage = [{"provider": "p", "model": "m", **{f"{name}Tokens": 1 for name in counts}}]
    interrupt = dict.fromkeys(("id", "reason", "message", "toolCallId", "expiresAt", "subagentRunId"), "x")
    interrupts = [interrupt | {"responseSchema": {}, "metadata": {}}]
    subagent = {"type": "SUBAGENT_STARTED", "subagentRunId": "s", "name": "n"}
    calling = {"toolCallId": "c", "toolCallName": "f", "parentMessageId": "m"}
    yield [START | run | common | {"input": run_input}]
    for last in [
        FINISH | {"result": 1, "usage": usage, "outcome": {"type": "success", "pendingToolCallIds": ["c"]}},
        FINISH | {"outcome": {"type": "interrupt", "interrupts": interrupts}},
        {"type": "RUN_ERROR", "message": "m", "code": "c", "usage": usage, **common},
        {"type": "MESSAGES_SNAPSHOT", "messages": messages},
        {"type": "TOOL_CALL_RESULT", "messageId": "m", "toolCallId": "c", "role": "tool", "content": parts},
        {"type": "TEXT_MESSAGE_START", "messageId": "m", "role": "user", "name": "n", "subagentRunId": "s", **common},
        {"type": "TEXT_MESSAGE_CHUNK", "messageId": "m", "role": "user", "name": "n", "delta": "x", **common},
        {"type": "TOOL_CALL_START", **calling},
        {"type": "TOOL_CALL_CHUNK", **calling, "delta": "x", "subagentRunId": "s"},
        {"type": "REASONING_MESSAGE_START", "messageId": "m", "role": "reasoning"},
        {"type": "REASONING_ENCRYPTED_VALUE", "subtype": "message", "entityId": "m", "encryptedValue": "e"},
        {
            "type": "STATE_DELTA",
            "delta": [{"op": "add", "path": "/a", "value": 1}, {"op": "copy", "from": "/a", "path": "/b"}],
        },
        {"type": "ACTIVITY_SNAPSHOT", "messageId": "m", "activityType": "p", "content": {}, "replace": True},
        {"type": "RAW", "event": 1, "source": "s"},
        {"type": "CUSTOM", "name": "n", "value": 1},
        subagent | {"description": "d", "parentToolCallId": "c", "parentMessageId": "m"},
    ]:
        yield [START, last]
    for last in [
        {"type": "SUBAGENT_FINISHED", "result": 1, "outcome": {"type": "suspended", "interruptIds": ["i"]}},
        {"type": "SUBAGENT_ERROR", "message": "m", "code": "c"},
    ]:
        yield [START, subagent, last | {"subagentRunId": "s"}]


def test_each_field_is_refused_when_missing_null_or_wrong_exactly_if_the_client_refuses_it():
    rng, streams = random.Random(SEED), []
    for *before, last in full_events():
        assert judge([*before, last]).valid
        for position in range(len(list(places(last)))):
            for replacement in (..., None, *rng.sample(["new", -1, 1.0, 1.5, 2**53, True, [], {}], 2)):
                changed = json.loads(json.dumps(last))
                parent, key = list(places(changed))[position]
                parent[key] = replacement
                if replacement is ...:
                    del parent[key]
                streams.append([*before, changed])
    disagreements = [
        (events[-1], ours.message)
        for events, theirs in zip(streams, oracle.judge([{"events": events} for events in streams]), strict=True)
        if (ours := judge(events)).index != theirs["index"] and ours.rule != "patch-failed"
    ]
    assert not disagreements, json.dumps(disagreements)


def test_a_rollback_leaves_the_client_with_the_wanted_messages_and_state_and_nothing_open():
    rng, cases = random.Random(SEED), []
    while len(cases) < 300:
        start = history(rng)
        stream, events = played(rng, start, rng.randrange(50))
        if stream.ended:
            continue
        # Going through a snapshot puts each tool result by its call, as the client would.
        messages = judge([START, {"type": "MESSAGES_SNAPSHOT", "messages": rng.choice([start, history(rng)])}]).messages
        state = {"at": json_value(rng)}
        rollback = stream.rollback(messages, state)
        assert stream.feed_all(rollback) == (len(rollback), None)
        assert (stream.messages, stream.rollback(messages, state)) == (messages, [])
        cases.append((start, [*events, *map(json.loads, rollback), FINISH], messages, state))
    assert_client_holds(cases)


def test_a_state_diff_takes_runbus_and_the_client_to_the_new_state():
    rng, cases, patches = random.Random(SEED), [], 0
    keys = [*KEYS, "constructor", "prototype", "toString"]
    for _ in range(400):
        old = new = json_value(rng, 4, keys)
        for _ in range(rng.randrange(4)):
            new = mutated(rng, new, json_value(rng, 1, keys))
        change = diff_state(old, new)
        assert (change is None) == (canonical(old) == canonical(new))
        events = [START, {"type": "STATE_SNAPSHOT", "snapshot": old}]
        if change:
            assert len(encode(change)) <= len(encode({"type": "STATE_SNAPSHOT", "snapshot": new}))
            patches += change.type == "STATE_DELTA"
            events.append(json.loads(encode(change)))
        assert canonical(judge(events).state) == canonical(new)
        cases.append(([], events, [], new))
    assert patches > 20
    assert_client_holds(cases)
