"""One socket to the broker. nats-py does the handshake, TLS, credentials, pings and the server's errors.

Messages pass it by in both directions. Its way costs a task and a queue for each subscription and parses every header,
which at a record for every few tokens is most of a service's CPU, and it can swallow a cancellation. This is the
only file that touches nats-py's private names, which is why pyproject.toml holds it to one minor version.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.errors import Error
from nats.protocol import command

from runbus.broker.message import Message, Splitter
from runbus.runtime.logs import log


class Wire(Client):
    _transport: Any

    def __init__(self) -> None:
        super().__init__()
        self.lost = asyncio.Event()
        self._outgoing: list[bytes] = []
        self._last_calls: list[Callable[[], None]] = []
        self._is_write_due = False
        self._soon = asyncio.get_running_loop().call_soon

    @property
    def is_clustered(self) -> bool:
        return bool(self._server_info.get("cluster"))

    def listen(self, on_message: Callable[[int, Message], None]) -> None:
        """Call this once connected. nats-py then hears only what is not a message."""
        reader = self._transport._io_reader
        reader.feed_data = Splitter(on_message, reader.feed_data).feed

    def send_message(self, subject: str, data: bytes, reply: str, headers: bytes) -> None:
        self._send(
            command.hpub_cmd(subject, reply, headers, data) if headers else command.pub_cmd(subject, reply, data)
        )

    def send_subscribe(self, subject: str, queue: str, sid: int) -> None:
        self._send(command.sub_cmd(subject, queue, sid))

    def send_unsubscribe(self, sid: int) -> None:
        self._send(command.unsub_cmd(sid, 0))

    def before_write(self, last_call: Callable[[], None]) -> None:
        self._last_calls.append(last_call)
        self._write_soon()

    async def finish_writing(self) -> None:
        self._write()
        with suppress(Error, TimeoutError, OSError):
            await self.flush(1)

    def _send(self, frame: bytes) -> None:
        self._outgoing.append(frame)
        if not self._is_write_due:
            self._write_soon()

    def _write_soon(self) -> None:
        """All that one turn of the loop sends leaves in one write."""
        if not self._is_write_due:
            self._is_write_due = True
            self._soon(self._write)

    def _write(self) -> None:
        while self._last_calls:
            try:
                self._last_calls.pop()()
            except Exception:
                log.exception("broker.handler_failed")
        outgoing, self._outgoing, self._is_write_due = self._outgoing, [], False
        if outgoing and not self.lost.is_set() and not (socket := self._transport._io_writer.transport).is_closing():
            socket.write(b"".join(outgoing))

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        self.lost.set()
        if writer := self._transport and self._transport._io_writer:
            writer.transport.abort()  # a plain close waits for the buffer to drain: for ever, if the broker is frozen
        self._pending_data_size = 0
        await super()._close(status, do_cbs)
