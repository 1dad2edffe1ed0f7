"""The messages and the state that events add up to, built as the official client builds them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from runbus.protocol import events as ev
from runbus.protocol.messages import JsonObject
from runbus.protocol.patch import Document
from runbus.protocol.rules import violation
from runbus.protocol.snapshots import calls_of, identified, merge

Encoded = bytes | msgspec.Raw
Turn = list[JsonObject]
"""A message with the tool results and activity that follow it. A result goes at the end of its call's turn."""


def _copy(message: JsonObject) -> JsonObject:
    """Copies as deep as a transcript ever changes a message."""
    if calls := calls_of(message):
        return {**message, "toolCalls": [{**call, "function": dict(call["function"])} for call in calls]}
    return dict(message)


def _annotate(target: JsonObject | None, event: ev.BaseEvent) -> None:
    if event.metadata is not None and target is not None:
        target["metadata"] = {**(target.get("metadata") or {}), **event.metadata}


def _sign(message: JsonObject, event: ev.OwnedEvent) -> JsonObject:
    if event.subagent_run_id is None:
        message.pop("subagentRunId", None)
    else:
        message["subagentRunId"] = event.subagent_run_id
    return message


class Transcript:
    """Deltas wait in lists and are joined only when needed, so that text grows in linear time."""

    def __init__(self, messages: Iterable[JsonObject], state: Any) -> None:
        self.state = Document(state)
        self.text_deltas: defaultdict[str, list[str]] = defaultdict(list)
        self._argument_deltas: defaultdict[str, list[str]] = defaultdict(list)
        self._reopened_calls: set[str] = set()
        self._load(list(messages))

    def read(self) -> list[JsonObject]:
        """The messages, which later events will leave as they are."""
        for message_id in list(self.text_deltas):
            self._join_text(message_id)
        for call_id, deltas in self._argument_deltas.items():
            self._calls[call_id]["function"]["arguments"] += "".join(deltas)
        self._argument_deltas.clear()
        return [_copy(message) for turn in self._turns for message in turn]

    def apply(self, event: ev.KnownEvent, data: Encoded) -> None:
        """Whole messages and parts are taken from `data`, so that their unknown fields survive."""
        if handler := _HANDLERS.get(type(event)):
            handler(self, event, data)

    def _load(self, messages: list[JsonObject]) -> None:
        self._turns: list[Turn] = [[]]
        # Where an id occurs twice, events reach the first.
        self._by_id: dict[str, JsonObject] = {}
        self._calls: dict[str, JsonObject] = {}
        self._results: dict[tuple[str, str], JsonObject] = {}
        self._calling_turns: dict[str, list[Turn]] = {}
        self._assistant_turns: dict[int, Turn] = {}  # by the identity of the message
        for message in identified(messages):
            self._add(_copy(message))

    def _add(self, message: JsonObject, turn: Turn | None = None) -> JsonObject:
        message_id, role = message["id"], message["role"]
        if message_id in self.text_deltas:
            self._join_text(message_id)
        if role not in ("tool", "activity"):
            self._turns.append([])
        turn = turn or self._turns[-1]
        turn.append(message)
        self._by_id.setdefault(message_id, message)
        if role == "tool":
            self._results.setdefault((message_id, message["toolCallId"]), message)
        elif role == "assistant":
            self._assistant_turns[id(message)] = turn
            for call in calls_of(message):
                self._index_call(call, turn)
        return message

    def _index_call(self, call: JsonObject, turn: Turn) -> None:
        self._calls.setdefault(call["id"], call)
        self._calling_turns.setdefault(call["id"], []).append(turn)

    def _writable(self, message_id: str) -> JsonObject | None:
        message = self._by_id.get(message_id)
        return message if message and message["role"] != "activity" else None

    def _join_text(self, message_id: str) -> None:
        deltas = self.text_deltas.pop(message_id, None)
        if deltas and (message := self._writable(message_id)):
            content = message.get("content")
            message["content"] = (content if isinstance(content, str) else "") + "".join(deltas)

    def _start_run(self, event: ev.RunStarted, data: Encoded) -> None:
        self._reopened_calls.clear()
        if event.input:
            for message in identified(msgspec.json.decode(data)["input"]["messages"]):
                if message["id"] not in self._by_id:
                    self._add(message)

    def _start_message(self, event: ev.TextMessageStart | ev.ReasoningMessageStart, _: Encoded) -> None:
        if event.message_id not in self._by_id:
            message = {"id": event.message_id, "role": event.role or "assistant", "content": ""}
            if type(event) is ev.TextMessageStart and event.name is not None:
                message["name"] = event.name
            self._add(_sign(message, event))
        _annotate(self._writable(event.message_id), event)

    def _extend_message(self, event: ev.TextMessageContent | ev.ReasoningMessageContent, _: Encoded) -> None:
        self.text_deltas[event.message_id].append(event.delta)
        _annotate(self._writable(event.message_id), event)

    def _end_message(self, event: ev.TextMessageEnd | ev.ReasoningMessageEnd, _: Encoded) -> None:
        _annotate(self._writable(event.message_id), event)

    def _start_call(self, event: ev.ToolCallStart, _: Encoded) -> None:
        call_id = event.tool_call_id
        if call := self._calls.get(call_id):
            call["function"]["name"] = event.tool_call_name
            self._reopened_calls.add(call_id)
        else:
            caller = self._caller_for(event)
            call = {"id": call_id, "type": "function", "function": {"name": event.tool_call_name, "arguments": ""}}
            caller["toolCalls"] = caller.get("toolCalls") or []
            caller["toolCalls"].append(call)
            self._index_call(call, self._assistant_turns[id(caller)])
        _annotate(call, event)

    def _caller_for(self, event: ev.ToolCallStart) -> JsonObject:
        parent = self._by_id.get(event.parent_message_id) if event.parent_message_id else None
        if parent and parent["role"] == "assistant":
            return parent
        message_id = event.tool_call_id if parent else event.parent_message_id or event.tool_call_id
        message = {"id": message_id, "role": "assistant"}
        return self._add(message if message_id in self._by_id else _sign(message, event))

    def _extend_call(self, event: ev.ToolCallArgs, _: Encoded) -> None:
        call_id = event.tool_call_id
        if call := self._calls.get(call_id):
            if call_id in self._reopened_calls:  # its new arguments replace the old
                self._reopened_calls.remove(call_id)
                self._argument_deltas.pop(call_id, None)
                call["function"]["arguments"] = ""
            self._argument_deltas[call_id].append(event.delta)
            _annotate(call, event)

    def _end_call(self, event: ev.ToolCallEnd, _: Encoded) -> None:
        if call := self._calls.get(event.tool_call_id):
            self._reopened_calls.discard(event.tool_call_id)
            _annotate(call, event)

    def _take_result(self, event: ev.ToolCallResult, data: Encoded) -> None:
        message_id, call_id = event.message_id, event.tool_call_id
        self._join_text(message_id)
        message = self._results.get((message_id, call_id))
        shares_its_id = message is None and message_id in self._by_id
        if message is None:
            message = self._add({"id": message_id, "role": "tool", "toolCallId": call_id}, self._turn_awaiting(call_id))
        message["content"] = event.content if isinstance(event.content, str) else msgspec.json.decode(data)["content"]
        _annotate(_sign(message, event), event)
        if shares_its_id:  # it may now be the first with that id
            self._load(self.read())

    def _turn_awaiting(self, call_id: str) -> Turn | None:
        """Some models use one call id again and again: the newest call with no result takes it, else the newest."""
        turns = self._calling_turns.get(call_id)
        if not turns or len(turns) == 1:
            return turns[0] if turns else None
        calling, answered = {id(turn) for turn in turns}, False
        for turn in reversed(self._turns):
            answered = answered or any(each["role"] == "tool" and each["toolCallId"] == call_id for each in turn)
            if id(turn) in calling:
                if not answered:
                    return turn
                answered = False
        return turns[-1]

    def _take_encrypted_value(self, event: ev.ReasoningEncryptedValue, _: Encoded) -> None:
        target = self._calls.get(event.entity_id) if event.subtype == "tool-call" else self._writable(event.entity_id)
        if target:
            target["encryptedValue"] = event.encrypted_value

    def _take_messages(self, event: ev.MessagesSnapshot, data: Encoded) -> None:
        self._load(merge(self.read(), identified(msgspec.json.decode(data)["messages"]), event.metadata))

    def _take_state(self, event: ev.StateSnapshot, _: Encoded) -> None:
        self.state = Document(event.snapshot)

    def _patch_state(self, event: ev.StateDelta, _: Encoded) -> None:
        self.state.apply(event.delta)

    def _take_activity(self, event: ev.ActivitySnapshot, _: Encoded) -> None:
        fresh = {"id": event.message_id, "role": "activity", "activityType": event.activity_type}
        message = self._by_id.get(event.message_id)
        replace = message is None or event.replace is not False
        if message is None:
            message = self._add(fresh)
        elif message["role"] != "activity":
            if not replace:
                return
            messages = self.read()
            messages[[each["id"] for each in messages].index(event.message_id)] = fresh
            self._load(messages)
            message = self._by_id[event.message_id]
        if replace:
            _sign(message, event).update(activityType=event.activity_type, content=event.content)
        _annotate(message, event)

    def _patch_activity(self, event: ev.ActivityDelta, _: Encoded) -> None:
        message = self._by_id.get(event.message_id)
        if message is None or message["role"] != "activity":
            raise violation("patch-failed", event.type, event.message_id, "there is no such activity message")
        content = Document(message["content"])
        content.apply(event.patch, event.type, event.message_id)
        if not isinstance(content.read(), dict):
            raise violation("patch-failed", event.type, event.message_id, "the content must stay an object")
        message.update(activityType=event.activity_type, content=content.read())
        _annotate(message, event)


_HANDLERS: dict[type, Callable[[Transcript, Any, Encoded], None]] = {
    ev.RunStarted: Transcript._start_run,
    ev.TextMessageStart: Transcript._start_message,
    ev.TextMessageContent: Transcript._extend_message,
    ev.TextMessageEnd: Transcript._end_message,
    ev.ReasoningMessageStart: Transcript._start_message,
    ev.ReasoningMessageContent: Transcript._extend_message,
    ev.ReasoningMessageEnd: Transcript._end_message,
    ev.ReasoningEncryptedValue: Transcript._take_encrypted_value,
    ev.ToolCallStart: Transcript._start_call,
    ev.ToolCallArgs: Transcript._extend_call,
    ev.ToolCallEnd: Transcript._end_call,
    ev.ToolCallResult: Transcript._take_result,
    ev.MessagesSnapshot: Transcript._take_messages,
    ev.StateSnapshot: Transcript._take_state,
    ev.StateDelta: Transcript._patch_state,
    ev.ActivitySnapshot: Transcript._take_activity,
    ev.ActivityDelta: Transcript._patch_activity,
}
