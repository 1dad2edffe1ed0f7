"""The JSON frames between a tool worker and delivery. A new frame is a class here and a member of a union below."""

from typing import Annotated, Any

import msgspec

from runbus.protocol import JsonObject
from runbus.tools.outcome import Failure
from runbus.tools.spec import ToolContext, ToolSpec

Word = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]


class Frame(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel", tag_field="type"):
    id: Annotated[str, msgspec.Meta(max_length=128)] | int | None = None
    """Chosen by whoever asks, and repeated in the answer."""


class Register(Frame, frozen=True, tag="register"):
    """Sent again, it replaces the worker's tools."""

    tools: Annotated[list[ToolSpec], msgspec.Meta(max_length=500)] = []
    name: Annotated[str, msgspec.Meta(max_length=128)] = ""
    sends: bool = False
    """Whether it takes `send` frames, for the channels that go by its name."""


class Registered(Frame, frozen=True, tag="registered"):
    tools: list[str]


class Invoke(Frame, frozen=True, tag="invoke"):
    tool: str
    arguments: JsonObject
    context: ToolContext
    timeout_seconds: float


class Result(Frame, frozen=True, tag="result"):
    ok: bool
    result: Any = None
    error: Failure | None = None
    truncated: bool = False
    retry_after_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """For a `send` that failed."""


class Send(Frame, frozen=True, tag="send"):
    """An outbound message. It is answered with a `result`."""

    message: JsonObject
    timeout_seconds: float


class Ingest(Frame, frozen=True, tag="ingest"):
    """What a person wrote on a channel: `text`, or the `payload` that answers an interrupt."""

    channel: Word
    sender: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    message_id: Word
    text: str = ""
    interrupt_id: Word | None = None
    payload: Any = None


class Cancel(Frame, frozen=True, tag="cancel"):
    """Nobody waits for the call with this id any more."""


class SetState(Frame, frozen=True, tag="set_state"):
    owner: Word
    state: Word
    agent: Word | None = None


class SetFlowProgress(Frame, frozen=True, tag="set_flow_progress"):
    owner: Word
    flow: Word
    completed: Annotated[list[Word], msgspec.Meta(max_length=500)]
    agent: Word | None = None


class Drain(Frame, frozen=True, tag="drain"):
    """Its sender is stopping. No new call goes to this socket, and delivery closes it once its calls have ended."""


class Ack(Frame, frozen=True, tag="ack"):
    pass


class Error(Frame, frozen=True, tag="error"):
    error: JsonObject
    frame: str | None = None
    """The type of the frame that is refused, if it had one."""


FromWorker = Register | Result | SetState | SetFlowProgress | Ingest | Drain
ToWorker = Registered | Invoke | Send | Cancel | Drain | Ack | Error
