"""Work that one replica does at a time, so that it needs no further agreement.

The holder keeps rewriting a record, conditionally. Another replica takes over once it has seen the record stand still
for a lease; by then the holder, unable to write, has stopped. No clocks are compared.
"""

import asyncio
import time

from msgspec.structs import replace

from runbus.broker.channels import ChannelState
from runbus.delivery.api import Desk
from runbus.delivery.outbox.waiting import Clock
from runbus.lifecycle.records import FORMAT

BEAT, _LEASE = 1.0, 5.0


class Lease:
    def __init__(self, desk: Desk, name: str) -> None:
        self._records, self._name = desk.broker.channels, name
        self._stopping, self._me = desk.service.stopping, desk.broker.connection.id
        self._seq = 0
        self.state = ChannelState(FORMAT)
        """What the last holder left, and what the next write stores."""

    async def take(self) -> bool:
        """Wait for our turn. False if the service stops first."""
        still_since = time.monotonic()
        while not self._stopping.is_set():
            async with asyncio.timeout(BEAT * 2):
                seq, self.state = await self._records.read(self._name)
            if seq != self._seq:
                self._seq, still_since = seq, time.monotonic()
            if self.state.holder in ("", self._me) or time.monotonic() - still_since > _LEASE:
                await self.renew()
                return True
            await Clock().nap(BEAT / 2, self._stopping)
        return False

    async def renew(self) -> None:
        """Raises `Conflict` if another replica has it."""
        await self._write(self._me)

    async def release(self) -> None:
        await self._write("")

    async def _write(self, holder: str) -> None:
        async with asyncio.timeout(_LEASE - 2 * BEAT):
            self._seq = await self._records.write(self._name, replace(self.state, holder=holder), self._seq)
