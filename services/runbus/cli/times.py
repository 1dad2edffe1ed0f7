"""Durations and moments as people type them."""

import re
import time
from datetime import datetime

from runbus.cli.terminal import UsageError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw]) ?")


def seconds_in(text: str) -> float | None:
    """`90`, `15m` or `1h30m`; None for anything else."""
    text = text.strip().lower()
    text += "s" if text.isdecimal() else ""
    if not text or _PART.sub("", text):
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(text))


def moment_of(text: str) -> float:
    """A duration back from now, or an ISO 8601 time, which is local unless it has an offset."""
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        if (seconds := seconds_in(text)) is None:
            raise UsageError(
                f"--since needs a duration (30m, 12h, 7d) or a time (2030-01-31T06:00), not {text!r}."
            ) from None
        return time.time() - seconds
