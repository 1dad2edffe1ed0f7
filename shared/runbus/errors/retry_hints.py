"""How long a provider asked us to wait, in each of the forms that providers say it."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_UNIT_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_AMOUNT = r"(\d{1,12}(?:\.\d{1,12})?) ?(ms|milli|s|m|h|d)(?:ec(?:ond)?|second|in(?:ute)?|ou?r|r|ay)?s?(?![a-z])"
_IN_WORDS = re.compile(
    rf"(?:(?:try again|retry|resets?|available) (?:in|after)|wait|retry_?delay\W{{1,6}}) ?((?:{_AMOUNT} ?){{1,4}})"
)


def retry_hint(headers: Mapping[str, str], words: str) -> float | None:
    """Seconds to wait. Header names and `words` are in lower case. The finest and most direct source wins."""
    milliseconds = _number(headers.get("retry-after-ms") or headers.get("x-ms-retry-after-ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    seconds = _delay(headers.get("retry-after", ""), headers)
    if seconds is not None:
        return seconds
    if said := _IN_WORDS.search(words):
        return _duration(said[1])
    return max(_resets_of_spent_limits(headers), default=None)


def _resets_of_spent_limits(headers: Mapping[str, str]) -> list[float]:
    """Pairs such as `x-ratelimit-remaining-tokens: 0` and `x-ratelimit-reset-tokens: 6m0s`."""
    spent = [name for name, value in headers.items() if "ratelimit" in name and "remaining" in name and value == "0"]
    delays = (_delay(headers.get(name.replace("remaining", "reset"), ""), headers) for name in spent)
    return [delay for delay in delays if delay is not None]


def _delay(value: str, headers: Mapping[str, str]) -> float | None:
    """A header that holds seconds, a duration, a Unix time or a date. Its sender's clock measures the last two."""
    now = _timestamp(headers.get("date", "")) or datetime.now(UTC).timestamp()
    number = _number(value)
    if number is None:
        moment = _timestamp(value)
        return _duration(value) if moment is None else max(0.0, moment - now)
    if number < 1e9:
        return number
    return max(0.0, (number / 1000 if number > 1e12 else number) - now)


def _number(value: str | None) -> float | None:
    try:
        number = float(value or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def _timestamp(value: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            moment = parse(value)
        except (ValueError, OverflowError):
            continue
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _duration(text: str) -> float | None:
    amounts = [float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, text)]
    return round(sum(amounts), 3) if amounts else None
