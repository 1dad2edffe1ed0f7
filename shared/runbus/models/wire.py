"""What the two families of API have in common: a request through the official SDK, and JSON frames coming back.

The SDK sends the request, but the frames are read here. Its stream reader drops the errors that llama.cpp, Gemini
and proxies send outside a `data:` line.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from runbus.errors import ProviderError, RunbusError
from runbus.errors.classifier import classify, classify_response
from runbus.models.answer import Draft
from runbus.models.endpoint import Endpoint
from runbus.models.history import Prompt
from runbus.models.settings import ModelSettings
from runbus.protocol import JsonObject

if TYPE_CHECKING:
    import httpx2

CONNECT_SECONDS = 10.0
_CLOSING_SECONDS = 5.0
"""How long usage may lag behind the finish reason."""
_LONGEST_LINE = 16 * 2**20
_MOST_STRAY_BYTES = 2**20

T = TypeVar("T")
Flush = Callable[[], Awaitable[None]]


class ProviderSaid(Exception):
    """The provider's own account of a failure. It is for the log, and never for the caller."""


def refuse(body: object) -> NoReturn:
    """For a failure that is reported after status 200."""
    raise classify_response(None, body) from ProviderSaid(body)


def shared_client(make: Callable[[str], T], url: str) -> T:
    """One connection pool for each address. It holds no key: each request brings its own."""
    client: T = _client_in_loop(make, url, asyncio.get_running_loop())
    return client


@cache
def _client_in_loop(make: Callable[[str], Any], url: str, _: asyncio.AbstractEventLoop) -> Any:
    return make(url)


class Wire(ABC):
    """One call to a model. It fills `draft`, and awaits `flush` whenever that has new events."""

    def __init__(self, endpoint: Endpoint, key: str, draft: Draft) -> None:
        self.endpoint = endpoint
        self.key = key
        self.draft = draft

    @abstractmethod
    async def send(self, prompt: Prompt) -> "httpx2.Response":
        """The response, with its body not yet read."""

    @abstractmethod
    def decode(self, frame: JsonObject) -> None: ...

    async def call(self, prompt: Prompt, settings: ModelSettings, flush: Flush) -> None:
        stray = bytearray()
        try:
            async with asyncio.timeout(settings.model_output_timeout):
                response = await self.send(prompt)
            try:
                await self._read(response.aiter_bytes(), stray, settings, flush)
            finally:
                await response.aclose()
        except TimeoutError:
            if not self.draft.finish_reason:
                raise ProviderError("The model stopped answering.", code="NETWORK") from ProviderSaid("It stalled.")
        except Exception as broken:
            # Once the finish reason is here the answer is whole, however the connection ends.
            if isinstance(broken, RunbusError) or not (self.draft.finish_reason and classify(broken)):
                raise
        with suppress(ValueError, RecursionError):
            self._take(msgspec.json.decode(stray))
        if not self.draft.finish_reason:
            words = f"The stream ended with no finish reason. {stray[:500].decode(errors='replace')}"
            raise ProviderError("The model's answer was cut off.", code="NETWORK") from ProviderSaid(words)

    async def _read(
        self, chunks: AsyncIterator[bytes], stray: bytearray, settings: ModelSettings, flush: Flush
    ) -> None:
        clock, draft = asyncio.get_running_loop().time, self.draft
        output_due = clock() + settings.model_output_timeout
        unfinished = bytearray()
        while True:
            silence = _CLOSING_SECONDS if draft.finish_reason else settings.model_stall_timeout
            async with asyncio.timeout_at(min(output_due, clock() + silence) if draft.first_output_at else output_due):
                chunk = await anext(chunks, None)
            whole, newline, rest = (b"\n" if chunk is None else chunk).rpartition(b"\n")
            if newline:
                for line in (unfinished + whole).splitlines():
                    self._read_line(line, stray, is_last=chunk is None)
                unfinished.clear()
            unfinished += rest
            if len(unfinished) > _LONGEST_LINE:
                raise ProviderError() from ProviderSaid("A line of the stream is longer than 16 MiB.")
            if draft.events:
                await flush()
                output_due = clock() + settings.model_output_timeout
            if chunk is None:
                return

    def _read_line(self, line: bytearray, stray: bytearray, *, is_last: bool) -> None:
        if line.startswith(b"data:"):
            try:
                frame = msgspec.json.decode(line[5:])
            except (ValueError, RecursionError):
                if is_last or bytes(line[5:].strip()) in (b"", b"[DONE]"):
                    return
                raise ProviderError(code="PROVIDER_UNAVAILABLE") from ProviderSaid(f"Not JSON: {line[:500]!r}")
            self._take(frame)
        elif line.startswith(b"error:"):
            refuse(line[6:].decode(errors="replace"))
        elif not line.startswith((b"event:", b"id:", b"retry:", b":")) and len(stray) < _MOST_STRAY_BYTES:
            stray += line

    def _take(self, frame: Any) -> None:
        if not isinstance(frame, dict) or frame.get("error") or frame.get("object") == "error":
            refuse(frame)
        try:
            self.decode(frame)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
            raise ProviderError(code="PROVIDER_UNAVAILABLE") from ProviderSaid(f"An unknown frame: {frame!r:.500}")


def text_in(value: object) -> str:
    """A member that must be text or null."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError("not text")


def count_in(counts: JsonObject | None, name: str) -> int | None:
    value = (counts or {}).get(name)
    return value if type(value) is int and 0 <= value < 2**53 else None
