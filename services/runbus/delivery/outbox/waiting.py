"""Time, and being woken before it is up."""

import asyncio
import time
from contextlib import suppress

_LONGEST_NAP = 15.0
_FIRST_LOOK, _IDLE_LOOK = 0.005, 1.0


class Clock:
    def now(self) -> float:
        return time.time()

    async def nap(self, seconds: float, until: asyncio.Event) -> None:
        """May return early, so that a waiter notices that its message has been erased."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _LONGEST_NAP)):
                await until.wait()


class Bell:
    """Paces a loop that looks for work. A ring can come before its message is readable, or not come at all."""

    def __init__(self) -> None:
        self._rung, self._pause = asyncio.Event(), _FIRST_LOOK

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        await Clock().nap(self._pause, self._rung)
        self._pause = _FIRST_LOOK if self._rung.is_set() else min(self._pause * 3, _IDLE_LOOK)
        self._rung.clear()
