"""The 31 events of AG-UI 1.0."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from runbus.protocol.messages import (
    MAX_SAFE_INTEGER,
    JsonObject,
    Message,
    Omittable,
    Outcome,
    Part,
    RunAgentInput,
    SubagentSuccess,
    SubagentSuspended,
    Typed,
    Usage,
)

TextRole: TypeAlias = Literal["developer", "system", "user", "assistant"]
Timestamp: TypeAlias = Annotated[int, Meta(ge=-MAX_SAFE_INTEGER, le=MAX_SAFE_INTEGER)]


class BaseEvent(Typed, kw_only=True):
    timestamp: Omittable[Timestamp] = None
    raw_event: Any = None
    metadata: Omittable[JsonObject] = None


class OwnedEvent(BaseEvent, kw_only=True):
    """An event that may carry a tag: the id of the subagent that it comes from."""

    subagent_run_id: str | None = None


class RunStarted(BaseEvent, tag="RUN_STARTED"):
    thread_id: str
    run_id: str
    protocol_version: Omittable[str] = None
    parent_run_id: str | None = None
    input: RunAgentInput | None = None


class RunFinished(BaseEvent, tag="RUN_FINISHED"):
    thread_id: str
    run_id: str
    result: Any = None
    outcome: Outcome | None = None
    usage: Omittable[list[Usage]] = None


class RunError(BaseEvent, tag="RUN_ERROR"):
    message: str
    code: Omittable[str] = None
    usage: list[Usage] | None = None


class StepStarted(OwnedEvent, tag="STEP_STARTED"):
    step_name: str


class StepFinished(OwnedEvent, tag="STEP_FINISHED"):
    step_name: str


class TextMessageStart(OwnedEvent, tag="TEXT_MESSAGE_START"):
    message_id: str
    role: Omittable[TextRole] = None
    name: Omittable[str] = None


class TextMessageContent(OwnedEvent, tag="TEXT_MESSAGE_CONTENT"):
    message_id: str
    delta: str


class TextMessageEnd(OwnedEvent, tag="TEXT_MESSAGE_END"):
    message_id: str


class TextMessageChunk(OwnedEvent, tag="TEXT_MESSAGE_CHUNK"):
    message_id: Omittable[str] = None
    role: Omittable[TextRole] = None
    name: Omittable[str] = None
    delta: Omittable[str] = None


class ToolCallStart(OwnedEvent, tag="TOOL_CALL_START"):
    tool_call_id: str
    tool_call_name: str
    parent_message_id: str | None = None


class ToolCallArgs(OwnedEvent, tag="TOOL_CALL_ARGS"):
    tool_call_id: str
    delta: str


class ToolCallEnd(OwnedEvent, tag="TOOL_CALL_END"):
    tool_call_id: str


class ToolCallChunk(OwnedEvent, tag="TOOL_CALL_CHUNK"):
    tool_call_id: Omittable[str] = None
    tool_call_name: Omittable[str] = None
    parent_message_id: str | None = None
    delta: Omittable[str] = None


class ToolCallResult(OwnedEvent, tag="TOOL_CALL_RESULT"):
    message_id: str
    tool_call_id: str
    content: str | list[Part]
    role: Literal["tool"] | None = None


class ReasoningStart(OwnedEvent, tag="REASONING_START"):
    message_id: str


class ReasoningEnd(OwnedEvent, tag="REASONING_END"):
    message_id: str


class ReasoningMessageStart(OwnedEvent, tag="REASONING_MESSAGE_START"):
    message_id: str
    role: Literal["reasoning"]


class ReasoningMessageContent(OwnedEvent, tag="REASONING_MESSAGE_CONTENT"):
    message_id: str
    delta: str


class ReasoningMessageEnd(OwnedEvent, tag="REASONING_MESSAGE_END"):
    message_id: str


class ReasoningMessageChunk(OwnedEvent, tag="REASONING_MESSAGE_CHUNK"):
    message_id: Omittable[str] = None
    delta: Omittable[str] = None


class ReasoningEncryptedValue(OwnedEvent, tag="REASONING_ENCRYPTED_VALUE"):
    subtype: Literal["message", "tool-call"]
    entity_id: str
    encrypted_value: str


class StateSnapshot(OwnedEvent, tag="STATE_SNAPSHOT"):
    snapshot: Any


class StateDelta(OwnedEvent, tag="STATE_DELTA"):
    delta: list[JsonObject]


class MessagesSnapshot(BaseEvent, tag="MESSAGES_SNAPSHOT"):
    messages: list[Message]


class ActivitySnapshot(OwnedEvent, tag="ACTIVITY_SNAPSHOT"):
    message_id: str
    activity_type: str
    content: JsonObject
    replace: Omittable[bool] = None


class ActivityDelta(OwnedEvent, tag="ACTIVITY_DELTA"):
    message_id: str
    activity_type: str
    patch: list[JsonObject]


class RawEvent(OwnedEvent, tag="RAW"):
    event: Any
    source: Omittable[str] = None


class Custom(OwnedEvent, tag="CUSTOM"):
    name: str
    value: Any


class SubagentStarted(BaseEvent, tag="SUBAGENT_STARTED"):
    subagent_run_id: str
    name: str
    description: Omittable[str] = None
    parent_subagent_run_id: Omittable[str] = None
    parent_tool_call_id: Omittable[str] = None
    parent_message_id: Omittable[str] = None


class SubagentFinished(BaseEvent, tag="SUBAGENT_FINISHED"):
    subagent_run_id: str
    result: Any = None
    outcome: Omittable[SubagentSuccess | SubagentSuspended] = None


class SubagentError(BaseEvent, tag="SUBAGENT_ERROR"):
    subagent_run_id: str
    message: str
    code: Omittable[str] = None


class UnknownEvent(Struct):
    """An event of a newer AG-UI. It changes nothing, and its bytes are passed on."""

    type: str


KnownEvent: TypeAlias = (
    RunStarted
    | RunFinished
    | RunError
    | StepStarted
    | StepFinished
    | TextMessageStart
    | TextMessageContent
    | TextMessageEnd
    | TextMessageChunk
    | ToolCallStart
    | ToolCallArgs
    | ToolCallEnd
    | ToolCallChunk
    | ToolCallResult
    | ReasoningStart
    | ReasoningEnd
    | ReasoningMessageStart
    | ReasoningMessageContent
    | ReasoningMessageEnd
    | ReasoningMessageChunk
    | ReasoningEncryptedValue
    | StateSnapshot
    | StateDelta
    | MessagesSnapshot
    | ActivitySnapshot
    | ActivityDelta
    | RawEvent
    | Custom
    | SubagentStarted
    | SubagentFinished
    | SubagentError
)
Event: TypeAlias = KnownEvent | UnknownEvent
