"""One socket to the broker. nats-py does the handshake, TLS, credentials, parsing and pings.

Its publish and subscribe are passed by: they cost a task and a queue for each subscription and parse every header of
every message, which at a record for each token is most of a service's CPU, and they can swallow a cancellation. This is
the only file that touches nats-py's private names, which is why pyproject.toml holds it to one minor version.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

from nats.aio.client import Client
from nats.aio.transport import TcpTransport
from nats.errors import Error
from nats.protocol import command

_VERSION_LINE = b"NATS/1.0"


class Message:
    __slots__ = ("data", "headers", "reply", "subject")

    def __init__(self, subject: str, reply: str, data: bytes, headers: bytes) -> None:
        self.subject, self.reply, self.data, self.headers = subject, reply, data, headers

    @property
    def status(self) -> int:
        """The broker's own answer, such as 503 for no responders; 0 for an ordinary message."""
        code = self.headers[9:12]
        return int(code) if self.headers[8:9] == b" " and code.isdigit() else 0


def header(headers: bytes, name: bytes) -> str:
    """The value of a header in any letter case, or "". Give `name` in lower case."""
    start = headers.lower().find(b"\r\n%b:" % name)
    if start < 0:
        return ""
    start += len(name) + 3
    return headers[start : headers.find(b"\r\n", start)].strip().decode(errors="replace")


def encode_headers(headers: Mapping[str, str]) -> bytes:
    """Values must be one line each: ours are numbers, tokens and compact JSON."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if lines.count("\n") != len(headers):
        raise ValueError("A header's value has a line break.")
    return b"%b\r\n%b\r\n" % (_VERSION_LINE, lines.encode())


class Wire(Client):
    def __init__(
        self, handlers: Mapping[int, Callable[[Message], None]], on_error: Callable[[Exception], None]
    ) -> None:
        super().__init__()
        self.lost = asyncio.Event()
        self._handlers, self._on_error = handlers, on_error
        self._outgoing: list[bytes] = []
        self._soon = asyncio.get_running_loop().call_soon

    def send_message(self, subject: str, data: bytes, reply: str, headers: bytes) -> None:
        self._send(
            command.hpub_cmd(subject, reply, headers, data) if headers else command.pub_cmd(subject, reply, data)
        )

    def send_subscribe(self, subject: str, queue: str, sid: int) -> None:
        self._send(command.sub_cmd(subject, queue, sid))

    def send_unsubscribe(self, sid: int) -> None:
        self._send(command.unsub_cmd(sid, 0))

    async def finish_writing(self) -> None:
        self._write()
        with suppress(Error, TimeoutError, OSError):
            await self.flush(1)

    def _write(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        if outgoing and self._transport and not self.lost.is_set():
            writer = cast(TcpTransport, self._transport)._io_writer
            if writer and not writer.is_closing():
                writer.write(b"".join(outgoing))

    def _send(self, frame: bytes) -> None:
        if not self._outgoing:
            self._soon(self._write)  # all that one turn of the loop sends leaves in one write
        self._outgoing.append(frame)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if handler := self._handlers.get(sid):
            try:
                handler(Message(subject.decode(errors="replace"), reply.decode(errors="replace"), data, headers or b""))
            except Exception as error:
                self._on_error(error)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        self.lost.set()
        # A plain close waits for the buffer to drain, which is for ever if the broker is frozen.
        writer: Any = self._transport and cast(TcpTransport, self._transport)._io_writer
        if writer:
            writer.transport.abort()
        self._pending_data_size = 0
        await super()._close(status, do_cbs)
