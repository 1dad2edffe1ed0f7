"""Mends what a cancelled or failed run leaves in a conversation, which a provider would refuse on every later turn."""

from collections.abc import Container, Iterable

from runbus.models.history import NO_RESULT, is_json_object
from runbus.protocol import JsonObject


def mended(messages: Iterable[JsonObject], awaited: Container[str | None] = ()) -> list[JsonObject]:
    """Each tool call gets whole arguments and, unless it is `awaited`, a result right behind it.

    Empty answers and results with no call are left out.
    """
    turns: list[tuple[JsonObject, dict[str, JsonObject]]] = []
    unanswered: dict[str, dict[str, JsonObject]] = {}
    for message in messages:
        if message["role"] == "tool":
            if (results := unanswered.pop(message["toolCallId"], None)) is not None:
                results[message["toolCallId"]] = message
        elif message["role"] == "assistant" and (calls := message.get("toolCalls")):
            results = {call["id"]: _no_result(message, call) for call in calls if call["id"] not in awaited}
            unanswered |= dict.fromkeys(results, results)
            turns.append((message | {"toolCalls": [_with_whole_arguments(call) for call in calls]}, results))
        elif message["role"] != "assistant" or message.get("content"):
            turns.append((message, {}))
    return [each for message, results in turns for each in (message, *results.values())]


def _no_result(message: JsonObject, call: JsonObject) -> JsonObject:
    return {"id": f"{message['id']}-{call['id']}", "role": "tool", "toolCallId": call["id"], "content": NO_RESULT}


def _with_whole_arguments(call: JsonObject) -> JsonObject:
    function = call["function"]
    return call if is_json_object(function["arguments"]) else call | {"function": function | {"arguments": "{}"}}
