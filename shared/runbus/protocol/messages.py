"""The values that AG-UI events and requests carry: messages, their parts, the run input, outcomes and usage.

Two spellings mark an optional field. Both read as None when it is absent, and neither is written when it is None.
`Omittable[T]` refuses a null on the wire. `T | None` takes one, because the official client does.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import Meta, Struct

_T = TypeVar("_T")
if TYPE_CHECKING:
    Omittable: TypeAlias = _T | None
else:
    Omittable = Annotated[_T, "not null"]  # msgspec does not check defaults, so None can still be one

JsonObject: TypeAlias = dict[str, Any]

MAX_SAFE_INTEGER = 2**53 - 1
Count: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_SAFE_INTEGER)]


class Shape(Struct, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    pass


class Typed(Shape, tag_field="type"):
    """A member of a union that is told apart by `type`."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class DataSource(Typed, tag="data"):
    value: str
    mime_type: str


class UrlSource(Typed, tag="url"):
    value: str
    mime_type: Omittable[str] = None


class FileSource(Typed, tag="file"):
    value: str
    provider: Omittable[str] = None
    mime_type: Omittable[str] = None


Source: TypeAlias = DataSource | UrlSource | FileSource


class TextPart(Typed, tag="text"):
    text: str
    id: Omittable[str] = None
    metadata: Omittable[JsonObject | list[Any] | str | float | bool] = None


class MediaPart(Typed):
    source: Source
    id: Omittable[str] = None
    metadata: Any = None


class ImagePart(MediaPart, tag="image"):
    pass


class AudioPart(MediaPart, tag="audio"):
    pass


class VideoPart(MediaPart, tag="video"):
    pass


class DocumentPart(MediaPart, tag="document"):
    pass


Part: TypeAlias = TextPart | ImagePart | AudioPart | VideoPart | DocumentPart


class FunctionCall(Shape):
    name: str
    arguments: str


class ToolCall(Typed, tag="function"):
    id: str
    function: FunctionCall
    encrypted_value: Omittable[str] = None
    metadata: Omittable[JsonObject] = None


class BaseMessage(Shape, tag_field="role", kw_only=True):
    id: str
    metadata: Omittable[JsonObject] = None
    subagent_run_id: Omittable[str] = None

    @property
    def role(self) -> str:
        return str(self.__struct_config__.tag)


class DeveloperMessage(BaseMessage, tag="developer"):
    content: str
    name: Omittable[str] = None
    encrypted_value: Omittable[str] = None


class SystemMessage(BaseMessage, tag="system"):
    content: str
    name: Omittable[str] = None
    encrypted_value: Omittable[str] = None


class UserMessage(BaseMessage, tag="user"):
    content: str | list[Part]
    name: Omittable[str] = None
    encrypted_value: Omittable[str] = None


class AssistantMessage(BaseMessage, tag="assistant"):
    content: Omittable[str] = None
    name: Omittable[str] = None
    tool_calls: Omittable[list[ToolCall]] = None
    encrypted_value: Omittable[str] = None


class ToolMessage(BaseMessage, tag="tool"):
    content: str | list[Part]
    tool_call_id: str
    error: Omittable[str] = None
    encrypted_value: Omittable[str] = None


class ReasoningMessage(BaseMessage, tag="reasoning"):
    content: str
    encrypted_value: Omittable[str] = None


class ActivityMessage(BaseMessage, tag="activity"):
    activity_type: str
    content: JsonObject


Message: TypeAlias = (
    DeveloperMessage | SystemMessage | UserMessage | AssistantMessage | ToolMessage | ReasoningMessage | ActivityMessage
)


class Tool(Shape):
    name: str
    description: str
    parameters: Any = None
    metadata: Omittable[JsonObject] = None


class Context(Shape):
    description: str
    value: str


class ResumeEntry(Shape):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None
    metadata: Omittable[JsonObject] = None


class RunAgentInput(Shape):
    thread_id: str
    run_id: str
    messages: list[Message]
    protocol_version: Omittable[str] = None
    parent_run_id: Omittable[str] = None
    state: Any = None
    tools: list[Tool] = []
    context: list[Context] = []
    forwarded_props: Any = None
    resume: list[ResumeEntry] = []


class Interrupt(Shape):
    id: str
    reason: str
    message: Omittable[str] = None
    tool_call_id: Omittable[str] = None
    response_schema: Omittable[JsonObject] = None
    expires_at: Omittable[str] = None
    metadata: Omittable[JsonObject] = None
    subagent_run_id: Omittable[str] = None


class SuccessOutcome(Typed, tag="success"):
    pending_tool_call_ids: list[str] | None = None


class CancelledOutcome(Typed, tag="cancelled"):
    pass


class InterruptOutcome(Typed, tag="interrupt"):
    interrupts: Annotated[list[Interrupt], Meta(min_length=1)]


Outcome: TypeAlias = SuccessOutcome | CancelledOutcome | InterruptOutcome


class SubagentSuccess(Typed, tag="success"):
    pass


class SubagentSuspended(Typed, tag="suspended"):
    interrupt_ids: Omittable[list[str]] = None


class Usage(Shape):
    provider: str | None = None
    model: Omittable[str] = None
    input_tokens: Omittable[Count] = None
    output_tokens: Omittable[Count] = None
    total_tokens: Omittable[Count] = None
    reasoning_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    cache_write_input_tokens: Count | None = None
