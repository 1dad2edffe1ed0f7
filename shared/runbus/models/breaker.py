"""Remembers that a model is down, so that runs go straight to its fallback."""

import time
from collections.abc import Callable

PAUSE_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 600.0


class Breaker:
    """Open from a failure until a call succeeds. While it is open, one call after each pause may probe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_probe: float | None = None

    @property
    def is_open(self) -> bool:
        return self._next_probe is not None

    def admits(self) -> bool:
        if self._next_probe is None:
            return True
        if self._clock() < self._next_probe:
            return False
        self.open()
        return True

    def open(self, hint: float | None = None) -> None:
        self._next_probe = self._clock() + min(max(hint or 0, PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        self._next_probe = None
