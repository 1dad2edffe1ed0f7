"""A worker's `on_send` handler: what it is given, and what its outcome means to the outbox."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from runbus.errors import DeliveryError
from runbus.protocol import JsonObject
from runbus.runtime.logs import log
from runbus.runtime.threads import call_anywhere
from runbus.tools import frames
from runbus.tools.outcome import Failure


class OutboundMessage(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    """The same on every attempt."""
    channel: str
    to: str
    text: str
    owner: str
    thread_id: str | None = None
    idempotency_key: str | None = None
    template: JsonObject | None = None
    run: JsonObject | None = None
    """For a run's reply: its `runId` and `status`, and any `result`, `error` or `interrupts`."""


OnSend = Callable[[OutboundMessage], Any]


async def hand_over(frame: frames.Send, on_send: OnSend | None) -> frames.Result:
    try:
        if on_send is None:
            raise DeliveryError(code="NO_SEND_HANDLER")
        await call_anywhere(partial(on_send, msgspec.convert(frame.message, OutboundMessage)))
    except DeliveryError as error:
        failure = Failure(error.code, error.message, error.retryable)
        return frames.Result(False, error=failure, retry_after_seconds=error.retry_after_seconds)
    except Exception as error:  # its text may hold secrets, so only the log gets it
        log.exception("worker.send_failed", id=frame.message.get("id"))
        return frames.Result(False, error=Failure("SEND_FAILED", f"on_send raised {type(error).__name__}.", True))
    return frames.Result(True)
