"""Attaches a chat system, here the terminal:  python examples/channels/terminal_chat.py http://127.0.0.1:8080"""

import asyncio
import sys
import uuid

from runbus.worker import OutboundMessage, Worker


async def show(message: OutboundMessage) -> None:
    print(f"To {message.to!r}: {message.text!r}", flush=True)


async def main(url: str) -> None:
    async with Worker(url, name="terminal", on_send=show).running() as worker:
        while line := await asyncio.to_thread(sys.stdin.readline):
            if text := line.strip():
                await worker.ingest("terminal", "ana", text, message_id=uuid.uuid4().hex)


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"))
