"""uvicorn bounds neither the size of a request's head nor the time that it takes to arrive. This does."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_BYTES, _MOST_SECONDS = 64 * 1024, 10


class BoundedHeads(HttpToolsProtocol):
    _head_bytes: int | None = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_MOST_SECONDS, transport.abort)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:  # the head is still not whole
            self._head_bytes += len(data)
            self._deadline = self._deadline or self.loop.call_later(_MOST_SECONDS, self.transport.abort)
            if self._head_bytes > _MOST_BYTES:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._head_bytes = self._deadline = None
