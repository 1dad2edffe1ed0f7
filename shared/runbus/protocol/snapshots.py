"""What a MESSAGES_SNAPSHOT does to the messages that the official client holds, and how to get a wanted result."""

from collections import defaultdict
from typing import Any

from runbus.protocol.messages import JsonObject
from runbus.protocol.patch import same

_CLIENT_SIDE = ("reasoning", "activity")


def calls_of(message: JsonObject) -> list[JsonObject]:
    return (message.get("toolCalls") or []) if message["role"] == "assistant" else []


def identified(messages: list[JsonObject]) -> list[JsonObject]:
    """A message in a newer role is unchecked. It can be kept only if it has an id."""
    return [message for message in messages if isinstance(message.get("id"), str)]


def merge(held: list[JsonObject], snapshot: list[JsonObject], metadata: JsonObject | None = None) -> list[JsonObject]:
    """Known ids are replaced in place and new ones appended. Of the rest, only reasoning and activity may stay."""
    given = {message["id"]: message for message in snapshot}
    roles = {message["role"] for message in snapshot}
    cleared_types = _cleared_activity_types(metadata or {}, None if "activity" in roles else [])

    def survives(message: JsonObject) -> bool:
        if message["role"] == "activity":
            return cleared_types is not None and message["activityType"] not in cleared_types
        return message["role"] == "reasoning" and "reasoning" not in roles

    kept = [given.get(message["id"], message) for message in held if message["id"] in given or survives(message)]
    kept_ids = {message["id"] for message in kept}
    return _with_results_after_calls(kept + [message for message in snapshot if message["id"] not in kept_ids])


def snapshots_to_reach(held: list[JsonObject], wanted: list[JsonObject]) -> list[list[JsonObject]]:
    """The fewest snapshots that leave a client with `wanted`, found by trying each plan on `merge`."""
    # Reasoning and activity outlive a snapshot that omits them, unless an earlier one made them assistant messages.
    stubs = [
        {"role": "assistant", **{key: message[key] for key in ("id", "subagentRunId") if message.get(key) is not None}}
        for message in held
        if message["role"] in _CLIENT_SIDE
    ]
    wanted_ids = {message["id"] for message in wanted}
    stale = [stub for stub in stubs if stub["id"] not in wanted_ids]
    reachable = _with_results_after_calls(wanted)
    plans: list[list[list[JsonObject]]] = [[wanted], [wanted + stale, wanted], [stale, wanted], [stubs, wanted]]
    for plan in plans:
        result = held
        for snapshot in plan:
            result = merge(result, snapshot)
        if same(result, reachable):
            return plan
    return [stubs, [], wanted]


def _cleared_activity_types(metadata: JsonObject, default: list[str] | None) -> list[str] | None:
    """None stands for every type."""
    options = metadata.get("@ag-ui/client", {})
    types: Any = options.get("authoritativeActivityTypes", default) if isinstance(options, dict) else []
    if types is None or (isinstance(types, list) and all(isinstance(name, str) for name in types)):
        return types
    return []


def _with_results_after_calls(messages: list[JsonObject]) -> list[JsonObject]:
    owed = _stray_results(messages)
    if not owed:
        return messages
    moved = {index for results in owed.values() for index in results}
    turns: list[tuple[int, list[JsonObject]]] = [(-1, [])]
    for index, message in enumerate(messages):
        if message["role"] not in ("tool", *_CLIENT_SIDE):
            turns.append((index, []))
        if index not in moved:
            turns[-1][1].append(message)
    ordered: list[JsonObject] = []
    for caller, turn in turns:
        place = len(turn)  # before any reasoning that trails the turn, which belongs to the next answer
        for position in reversed(range(len(turn))):
            if turn[position]["role"] not in _CLIENT_SIDE:
                break
            if turn[position]["role"] == "reasoning":
                place = position
        ordered += [*turn[:place], *(messages[index] for index in sorted(owed.get(caller, ()))), *turn[place:]]
    return ordered


def _stray_results(messages: list[JsonObject]) -> dict[int, list[int]]:
    """The positions of the tool results that stand apart from their calls, by the position of the calling message."""
    unanswered: defaultdict[str, list[int]] = defaultdict(list)
    times_called: defaultdict[str, int] = defaultdict(int)
    late: list[int] = []
    early: dict[str, int] = {}
    speaker = -1
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            call_id = message["toolCallId"]
            if not times_called[call_id]:
                early.setdefault(call_id, index)
            elif unanswered[call_id][-1:] == [speaker]:
                unanswered[call_id].pop()
            elif unanswered[call_id]:
                late.append(index)
        elif message["role"] not in _CLIENT_SIDE:
            speaker = index
            for call in calls_of(message):
                unanswered[call["id"]].append(index)
                times_called[call["id"]] += 1
    owed: defaultdict[int, list[int]] = defaultdict(list)
    for index in reversed(late):
        callers = unanswered[messages[index]["toolCallId"]]
        while callers and callers[-1] > index:
            callers.pop()
        if callers:
            owed[callers.pop()].append(index)
    for call_id, index in early.items():
        if times_called[call_id] == 1 and unanswered[call_id]:
            owed[unanswered[call_id][0]].append(index)
    return owed
