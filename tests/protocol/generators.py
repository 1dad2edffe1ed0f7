"""Seeded random values, messages and streams. Ids come from a small pool, so that they collide in every way."""

import copy

from runbus.errors import ProtocolError
from runbus.protocol import Stream, encode

START = {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
FINISH = {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}
IDS = ["a", "b", "c", "d", "e", ""]
KEYS = ["a", "b", "0", "", "x/y", "~0", "-"]


def json_value(rng, depth=3, keys=KEYS):
    kind = rng.random() if depth else 1
    if kind < 0.35:
        return {key: json_value(rng, depth - 1, keys) for key in rng.sample(keys, rng.randrange(5))}
    if kind < 0.6:
        return [json_value(rng, depth - 1, keys) for _ in range(rng.randrange(5))]
    return rng.choice([None, True, False, 0, 1, 2.5, "", "é\u2028", '[\\"{', "\\", "long " * 30])


def places(value):
    """Every container in the value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(rng, value, replacement):
    holder = [copy.deepcopy(value)]
    parent, key = rng.choice(list(places(holder)))
    if parent is not holder and rng.random() < 0.3:
        del parent[key]
    elif parent is not holder and isinstance(parent, list) and rng.random() < 0.4:
        parent.insert(key, replacement)
    else:
        parent[key] = replacement
    return holder[0]


def operation(rng):
    def pointer():
        return "".join("/" + rng.choice(["a", "b", "0", "0", "1", "-", "x~1y"]) for _ in range(rng.randrange(3)))

    name = rng.choice(["add", "add", "remove", "replace", "move", "copy", "test"])
    operand = {"from": pointer()} if name in ("move", "copy") else {"value": json_value(rng, 2)}
    return {"op": name, "path": pointer(), **({} if name == "remove" else operand)}


def maybe(rng, chance, **fields):
    return {name: value for name, value in fields.items() if rng.random() < chance}


def message(rng, message_id):
    call = {"id": rng.choice(IDS[:3]), "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = rng.choice(
        [
            {"role": "user", "content": rng.choice(["q", [{"type": "text", "text": "q"}]])},
            {"role": "assistant", "content": "old"},
            {"role": "assistant", "toolCalls": [call]},
            {"role": "tool", "toolCallId": call["id"], "content": "done"},
            {"role": "reasoning", "content": "hm"},
            {"role": "activity", "activityType": rng.choice("pq"), "content": {}},
        ]
    )
    return {"id": message_id, **body, **maybe(rng, 0.1, subagentRunId="s", metadata={"old": 1})}


def history(rng):
    return [message(rng, message_id) for message_id in rng.sample(IDS, rng.randrange(len(IDS)))]


def event(rng, chunks=False):
    one, other = rng.choice(IDS), rng.choice(IDS)
    on_message, on_call, delta = {"messageId": one}, {"toolCallId": one}, {"delta": rng.choice("xyz")}
    subagent = {"subagentRunId": rng.choice("suv")}
    clears = {"@ag-ui/client": rng.choice([1, {}, *({"authoritativeActivityTypes": each} for each in (None, ["p"]))])}
    tagged = [
        ("TEXT_MESSAGE_START", on_message | maybe(rng, 0.2, role="user", name="n")),
        *[("TEXT_MESSAGE_CONTENT", on_message | delta), ("TOOL_CALL_ARGS", on_call | delta)] * 4,
        ("TOOL_CALL_START", on_call | {"toolCallName": rng.choice("fg")} | maybe(rng, 0.5, parentMessageId=other)),
        ("TOOL_CALL_END", on_call),
        ("TOOL_CALL_RESULT", on_call | {"messageId": other, "content": rng.choice("12")}),
        ("REASONING_MESSAGE_START", on_message | {"role": "reasoning"}),
        ("REASONING_MESSAGE_CONTENT", on_message | delta),
        *[(name, on_message) for name in ("TEXT_MESSAGE_END", "REASONING_MESSAGE_END")],
        *[(name, on_message) for name in ("REASONING_START", "REASONING_END")],
        *[(name, {"stepName": one}) for name in ("STEP_STARTED", "STEP_FINISHED")],
        (
            "REASONING_ENCRYPTED_VALUE",
            {"subtype": rng.choice(["message", "tool-call"]), "entityId": one, "encryptedValue": other},
        ),
        ("STATE_SNAPSHOT", {"snapshot": json_value(rng, 2)}),
        ("STATE_DELTA", {"delta": [operation(rng) for _ in range(rng.randrange(3))]}),
        ("ACTIVITY_SNAPSHOT", on_message | {"activityType": "p", "content": {"a": 1}} | maybe(rng, 0.3, replace=False)),
        ("ACTIVITY_DELTA", on_message | {"activityType": "q", "patch": [{"op": "add", "path": "/b", "value": other}]}),
        ("CUSTOM", {"name": "n", "value": None}),
        ("RAW", {"event": 1}),
    ]
    if chunks:
        tagged += [
            ("TEXT_MESSAGE_CHUNK", maybe(rng, 0.6, messageId=one, **delta) | maybe(rng, 0.1, role="user", name="n")),
            (
                "TOOL_CALL_CHUNK",
                maybe(rng, 0.6, toolCallId=one, toolCallName="f", **delta) | maybe(rng, 0.2, parentMessageId=other),
            ),
            ("REASONING_MESSAGE_CHUNK", maybe(rng, 0.6, messageId=one, **delta) | maybe(rng, 0.1, rawEvent=1)),
        ] * 12
    untagged = [
        ("MESSAGES_SNAPSHOT", {"messages": history(rng)} | maybe(rng, 0.3, metadata=clears)),
        ("SUBAGENT_STARTED", subagent | {"name": "n"} | maybe(rng, 0.3, parentSubagentRunId="s")),
        ("SUBAGENT_FINISHED", subagent),
        ("SUBAGENT_ERROR", subagent | {"message": "m"}),
        ("RUN_STARTED", START | maybe(rng, 0.5, input={"threadId": "t", "runId": "r", "messages": history(rng)})),
        rng.choice([("RUN_ERROR", {"message": "m"}), *[("RUN_FINISHED", FINISH)] * 5]),
    ]
    if rng.random() < 0.12:
        name, fields = rng.choice(untagged)
        return {"type": name, **fields}
    name, fields = rng.choice(tagged)
    return {"type": name, **fields, **maybe(rng, 0.2, **subagent, metadata={other: one})}


def played(rng, messages, tries):
    """Offers random events to a Stream. Returns it, with the events that it took."""
    stream, taken = Stream(messages), []
    for candidate in [START, *(event(rng) for _ in range(tries))]:
        try:
            stream.feed(encode(candidate))
        except ProtocolError:
            continue
        taken.append(candidate)
    return stream, taken
