"""Turns what an agent hands over into JSON that every reader can parse."""

import json
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from runbus.errors import SerializationError
from runbus.protocol.rules import shorten

MAX_DEPTH = 128
ALWAYS_SHALLOW = 2 * MAX_DEPTH
"""JSON of at most this many bytes has no room to be too deep."""

_OPEN, _CLOSE = b"\x01", b"\xff"  # +1 and -1, as signed bytes
_STEPS = bytes.maketrans(b"[{]}", _OPEN * 2 + _CLOSE * 2)
_FILLER = bytes(set(range(256)) - set(b'[]{}"'))
_WORTH_COUNTING = 16 * 1024
_AG_UI_TOKENS = ("TextMessageContentEvent", "ReasoningMessageContentEvent", "ToolCallArgsEvent")
_TOO_DEEP = f"it contains itself or is nested deeper than {MAX_DEPTH} levels"


def check_depth(data: bytes, limit: int) -> bool:
    """Whether the arrays and objects of this JSON nest at most `limit` deep. It parses nothing and never recurses."""
    if len(data) < _WORTH_COUNTING and data.count(b"[") + data.count(b"{") <= limit:
        return True
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_STEPS, _FILLER).replace(b'""', b"")
    steps = b"".join(marks.split(b'"')[::2])
    if _OPEN * (limit + 1) in steps:
        return False
    # Taking out every innermost pair removes one level, far faster than summing. Go on while that pays.
    while len(outer := steps.replace(_OPEN + _CLOSE, b"")) < len(steps) * 0.9:
        steps, limit = outer, limit - 1
    return max(accumulate(memoryview(steps).cast("b"), initial=0)) <= limit


@lru_cache
def _token_aliases(kind: Any) -> dict[str, str] | None:
    if kind.__module__.startswith("ag_ui.") and kind.__name__ in _AG_UI_TOKENS:
        return {name: field.serialization_alias or name for name, field in kind.model_fields.items()}
    return None


def _as_json(value: Any) -> Any:
    kind: Any = type(value)
    aliases = _token_aliases(kind)
    if aliases and not (value.raw_event or vars(value).get("metadata") or value.__pydantic_extra__):
        # The same as `model_dump` gives, which would be half of all that a token costs its host.
        return {aliases[name]: member for name, member in vars(value).items() if member is not None}
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    if hasattr(kind, "model_dump"):
        try:
            return value.model_dump(mode="json", by_alias=True)
        except UnicodeEncodeError:  # a lone surrogate in a key, which `encode` will mend
            return value.model_dump(by_alias=True)
    if isinstance(value, str):  # msgspec takes no subclass of str or float, such as Markup or numpy's float64
        return str.__str__(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"an object of type {type(value).__name__} has no JSON form")


def _with_floats(value: Any) -> Any:
    """Like `_as_json`, but before pydantic has turned NaN into null."""
    if hasattr(type(value), "model_dump"):
        return value.model_dump()
    return float(value) if isinstance(value, float) else None


_encode = msgspec.json.Encoder(enc_hook=_as_json).encode
_encode_finite = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"), skipkeys=True).encode


def encode(value: Any) -> bytes:
    """Compact JSON for JSON values, structs, dataclasses and pydantic models. Raises SerializationError."""
    try:
        try:
            data = _encode(value)
        except UnicodeEncodeError:
            text = _encode_finite(msgspec.to_builtins(value, enc_hook=_as_json, str_keys=True))
            data = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()
        if data.find(b"null") >= 0:  # which is also how msgspec writes NaN and the infinities
            _refuse_non_finite(value)
    except RecursionError:
        raise _unsendable(_TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise _unsendable(str(error)) from error
    if len(data) > ALWAYS_SHALLOW and not check_depth(data, MAX_DEPTH):
        raise _unsendable(_TOO_DEEP)
    return data


def as_plain(value: Any) -> Any:
    """A copy of the value as a reader of its JSON gets it. Raises SerializationError."""
    return msgspec.json.decode(encode(value))


def pydantic_value(kind: type[Any], value: Any) -> Any:
    """A `dec_hook` with which msgspec reads pydantic's models too."""
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    raise TypeError(f"{kind.__name__} cannot be read from JSON")


def _refuse_non_finite(value: Any) -> None:
    plain = msgspec.to_builtins(value, enc_hook=_with_floats)
    try:
        _encode_finite(plain)
    except ValueError:
        raise ValueError("it holds NaN or an infinity") from None


def _unsendable(reason: str) -> SerializationError:
    return SerializationError(f"The value cannot be sent as JSON: {shorten(reason)}.")
