"""Reads events and run inputs into their types, refusing the values that the official client refuses."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, cast, get_args

import msgspec
from msgspec import inspect

from runbus.errors import RequestError
from runbus.protocol.encoding import ALWAYS_SHALLOW, MAX_DEPTH, check_depth
from runbus.protocol.events import (
    ActivityDelta,
    Event,
    KnownEvent,
    MessagesSnapshot,
    RunError,
    RunStarted,
    StateDelta,
    ToolCallResult,
    UnknownEvent,
)
from runbus.protocol.messages import JsonObject, RunAgentInput
from runbus.protocol.patch import malformed_operation
from runbus.protocol.rules import bad_value, shorten

_CLASSES = {cls.__struct_config__.tag: cls for cls in get_args(KnownEvent)}
_shape_of = cache(inspect.type_info)  # when first needed, since all of them would slow every command's start
_RETIRED = {f"THINKING_{name}" for name in ("START", "END")} | {
    f"THINKING_TEXT_MESSAGE_{name}" for name in ("START", "CONTENT", "END")
}
_NEWER = object()
_PATH = re.compile(r"(\.\w+|\[\d+\])+`")

decode_typed = msgspec.json.Decoder(KnownEvent).decode
"""The quick first try. What it refuses may still be valid, and a few events need more checks than their types."""
_NEEDS_MORE_CHECKS = frozenset({StateDelta, ActivityDelta, RunError, MessagesSnapshot, ToolCallResult})
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_event(data: bytes | msgspec.Raw) -> Event:
    """Raises ProtocolError. Unknown fields are not in the result: keep `data` to pass them on."""
    if len(data) > ALWAYS_SHALLOW and not check_depth(bytes(data), MAX_DEPTH):
        raise bad_value("invalid-json", None, f"it is nested deeper than {MAX_DEPTH} levels")
    try:
        event: Event = decode_typed(data)
        if type(event) not in _NEEDS_MORE_CHECKS and not (type(event) is RunStarted and event.input):
            return event
    except UNREADABLE:
        pass
    try:
        value = msgspec.json.decode(data)
    except UNREADABLE as error:
        raise bad_value("invalid-json", None, str(error)) from error
    return convert_event(value)


def convert_event(value: Any) -> Event:
    """`decode_event` for JSON that is already parsed."""
    if not isinstance(value, dict):
        raise bad_value("invalid-json", None, "it is not a JSON object")
    name = value.get("type")
    if not name or not isinstance(name, str):
        raise bad_value("invalid-event", None, "`type` must be a string that is not empty")
    if name in _RETIRED:
        raise bad_value("retired-event", name, "AG-UI 1.0 has the REASONING events in its place")
    if name not in _CLASSES:
        return UnknownEvent(name)
    try:
        try:
            event: Event = msgspec.convert(value, _CLASSES[name])
        except msgspec.ValidationError:
            value = _prune(value, _shape_of(_CLASSES[name]), nulls=False, newer=True)
            event = msgspec.convert(value, _CLASSES[name])
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise bad_value("invalid-event", name, _as_sent(error, value)) from error
    for problem in _problems_beyond_types(event, value):
        raise bad_value("invalid-event", name, problem)
    return event


def _problems_beyond_types(event: Event, value: JsonObject) -> Iterator[str]:
    match event:
        case StateDelta() | ActivityDelta():
            field = "delta" if isinstance(event, StateDelta) else "patch"
            for index, operation in enumerate(value[field]):
                if problem := malformed_operation(operation):
                    yield f"{problem} - at `$.{field}[{index}]`"
        case RunError(usage=list()):  # the client forgives these nulls only in RUN_FINISHED
            for index, usage in enumerate(value["usage"]):
                for field in ("provider", "reasoningTokens", "cachedInputTokens", "cacheWriteInputTokens"):
                    if usage.get(field, 0) is None:
                        yield f"Expected a value, got `null` - at `$.usage[{index}].{field}`"
        case ToolCallResult(content=list()):  # and this one only in the parts of a message
            for index, part in enumerate(value["content"]):
                if part["type"] in ("image", "audio", "video", "document") and part.get("metadata", 0) is None:
                    yield f"Expected a value, got `null` - at `$.content[{index}].metadata`"
        case MessagesSnapshot():
            yield from _untyped_calls(value["messages"], "$.messages")
        case RunStarted(input=RunAgentInput()):
            yield from _untyped_calls(value["input"]["messages"], "$.input.messages")


def _untyped_calls(messages: list[JsonObject], path: str) -> Iterator[str]:
    """msgspec does without the tag of a struct that is in no union. The client does not."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and any("type" not in call for call in message.get("toolCalls", ())):
            yield f"Object missing required field `type` - at `{path}[{index}].toolCalls`"


def parse_input(value: JsonObject) -> RunAgentInput:
    """Raises RequestError. Optional nulls read as absent, and the roles and parts of a newer AG-UI are left out."""
    try:
        try:
            run_input = msgspec.convert(value, RunAgentInput)
        except msgspec.ValidationError:
            value = _prune(value, _shape_of(RunAgentInput), nulls=True, newer=True)
            run_input = msgspec.convert(value, RunAgentInput)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise _bad_request(_as_sent(error, value)) from error
    for problem in _untyped_calls(value["messages"], "$.messages"):
        raise _bad_request(problem)
    return run_input


def _bad_request(problem: str) -> RequestError:
    return RequestError(f"The request has the wrong shape: {shorten(problem)}.", code="INVALID_MESSAGE")


def without_nulls(event: JsonObject) -> JsonObject:
    """Leaves out the optional fields that are null. Nulls that are data stay, and `event` is not changed."""
    name = event.get("type")
    kind = _CLASSES.get(name) if isinstance(name, str) else None
    if kind is None or all(type(member) is str for member in event.values()):
        return event
    return cast(JsonObject, _prune(event, _shape_of(kind), nulls=True, newer=False))


class _Thinned(list[Any]):
    """A list without its newer entries. It remembers where the others stood."""

    def __init__(self, entries: list[Any]) -> None:
        self.positions = [position for position, entry in enumerate(entries) if entry is not _NEWER]
        super().__init__(entries[position] for position in self.positions)


def _as_sent(error: Exception, pruned: Any) -> str:
    """msgspec's message, with its path counting the entries that the sender wrote and not those that were kept."""
    problem, marker, path = str(error).rpartition(" - at `$")
    if not marker or not _PATH.fullmatch(path):
        return str(error)
    steps = ""
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        steps += f".{key}" if key else f"[{pruned.positions[int(index)] if isinstance(pruned, _Thinned) else index}]"
        pruned = pruned[key or int(index)]
    return f"{problem}{marker}{steps}`"


def _prune(value: Any, shape: inspect.Type, *, nulls: bool, newer: bool) -> Any:
    """Copies `value` without its optional nulls, or without the union members that a newer AG-UI has added.

    Whatever does not fit `shape` stays as it is, for msgspec to name.
    """
    options = shape.types if isinstance(shape, inspect.UnionType) else (shape,)
    if isinstance(value, list | tuple):
        for option in options:
            if isinstance(option, inspect.ListType):
                entries = [_prune(entry, option.item_type, nulls=nulls, newer=newer) for entry in value]
                return _Thinned(entries) if _NEWER in entries else entries
    elif isinstance(value, dict):
        structs = [option for option in options if isinstance(option, inspect.StructType)]
        for struct in structs:
            if len(structs) == 1 or value.get(struct.tag_field) == struct.tag:
                return _prune_fields(value, struct, nulls=nulls, newer=newer)
        if newer and structs and isinstance(value.get(structs[0].tag_field), str):
            return _NEWER
    elif isinstance(value, float) and value.is_integer() and isinstance(options[0], inspect.IntType):
        return int(value)  # JavaScript cannot tell 1.0 from 1
    return value


def _prune_fields(value: JsonObject, struct: inspect.StructType, *, nulls: bool, newer: bool) -> Any:
    pruned = dict(value)
    for field in struct.fields:
        member = value.get(field.encode_name, "")
        if type(member) is str:
            continue
        member = pruned[field.encode_name] = _prune(member, field.type, nulls=nulls, newer=newer)
        if member is _NEWER and field.required:
            return _NEWER
        if member is _NEWER or (nulls and member is None and not field.required):
            del pruned[field.encode_name]
    return pruned
