"""What goes wrong. One fault at a time, each mended before the next, and never two broker nodes down together."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress

from tests.stack import eventually, free_port


class Cable:
    """Stands between the services and one broker node, so that their connections can be cut."""

    def __init__(self, broker):
        self.port, self._target, self._writers = free_port(), broker.port, set()
        self.url = f"nats://127.0.0.1:{self.port}"

    async def plug_in(self):
        return await asyncio.start_server(self._relay, "127.0.0.1", self.port)

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _relay(self, reader, writer):
        async def copy(source, sink):
            with suppress(OSError):
                while data := await source.read(2**16):
                    sink.write(data)
                    await sink.drain()
            sink.transport.abort()

        self._writers.add(writer)
        with suppress(OSError, asyncio.CancelledError):
            upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(copy(reader, upstream), copy(upstream_reader, writer))
        writer.transport.abort()
        self._writers.discard(writer)


class Faults:
    PLAN = (
        *(
            (fault, kind)
            for fault in ("kill", "pause", "terminate")
            for kind in ("host", "verifier", "delivery", "broker")
        ),
        ("cut", "cable"),
        ("cut", "cable"),
        ("kill", "host"),
        ("kill", "verifier"),
    )

    def __init__(self, stack, cables, chance):
        self._stack, self._cables, self._chance = stack, cables, chance
        self.done = Counter()

    async def cause(self, enough):
        """Go through the whole plan at least once, in a seeded order, and on until `enough` is set."""
        plan = []
        while not enough.is_set() or self.done.total() < len(self.PLAN):
            plan = plan or self._chance.sample(self.PLAN, len(self.PLAN))
            await asyncio.sleep(self._chance.uniform(1, 3))
            fault, kind = plan.pop()
            await self._inflict(fault, kind)
            self.done[f"{fault} {kind}"] += 1

    async def _inflict(self, fault, kind):
        chance = self._chance
        if fault == "cut":
            return chance.choice(self._cables).cut()
        victim = chance.choice(self._stack.brokers if kind == "broker" else self._stack.all(kind))
        if fault == "pause":
            victim.signal(signal.SIGSTOP)
            await asyncio.sleep(chance.choice([1, 7]))  # within the lease, and past it
            victim.signal(signal.SIGCONT)
        else:
            victim.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            await eventually(lambda: not victim.alive, 120)
            await asyncio.sleep(chance.uniform(0, 3))
            victim.start()
        await asyncio.to_thread(victim.wait_ready, 180)
