import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backoff:
    """Delays that double from `first` up to `cap` seconds. Jitter keeps replicas from retrying in step."""

    first: float = 1.0
    cap: float = 30.0

    def delay(self, attempt: int) -> float:
        """Seconds to wait after the `attempt`-th failure, counting from 1."""
        ceiling = min(self.cap, self.first * 2.0 ** min(attempt - 1, 64))
        return ceiling * random.uniform(0.75, 1.0)
