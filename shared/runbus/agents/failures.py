"""A step's exception as JSON, and back as one that the agent's `except` clauses take as they took the first."""

import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from runbus.errors import RunbusError, SerializationError
from runbus.errors.classifier import classify
from runbus.protocol import JsonObject, as_plain


def describe(error: Exception, *, idempotent: bool) -> JsonObject:
    """`passing` says that the failure may go away, and `repeatable` that it is safe to find out."""
    known = error if isinstance(error, RunbusError) else classify(error)
    kept = known or error  # a provider's own words are never stored
    # Raising a retryable error of ours says that nothing happened. A timeout from some HTTP client says no such thing.
    was_refused = known is not None and (known is error or known.code == "RATE_LIMIT")
    return {
        "classes": [[each.__module__, each.__qualname__] for each in type(kept).__mro__],
        "args": _storable({"args": kept.args}).get("args", [_storable({"text": str(kept)})["text"]]),
        "members": _storable(vars(kept)),
        "passing": known is not None and known.retryable,
        "repeatable": idempotent or was_refused,
    }


def revive(failure: JsonObject) -> Exception:
    """Of the same class or, where that was defined inside a function, of its nearest base."""
    for module, name in failure["classes"]:
        with suppress(AttributeError, KeyError, TypeError):
            kind: Any = reduce(getattr, name.split("."), sys.modules[module])
            if issubclass(kind, Exception):
                error: Exception = kind.__new__(kind, *failure["args"])
                error.args = tuple(failure["args"])
                vars(error).update(failure["members"])
                return error
    return Exception(*failure["args"])


def _storable(values: dict[str, Any]) -> JsonObject:
    kept = {}
    for name, value in values.items():
        with suppress(SerializationError):
            kept[name] = as_plain(value)
    return kept
