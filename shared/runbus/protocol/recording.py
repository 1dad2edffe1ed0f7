"""Reads a recorded stream, and judges it as a whole."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from runbus.errors import ProtocolError, RequestError
from runbus.protocol.chunks import Expander
from runbus.protocol.encoding import encode
from runbus.protocol.messages import JsonObject
from runbus.protocol.stream import Stream

_LINE_END = re.compile(r"\r\n|\r|\n")  # not splitlines(), which also splits at characters that JSON strings may hold
_SSE_FIELDS = ("data", "event", "id", "retry")


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    valid: bool
    index: int | None = None
    """The position of the first refused event, counted from 0 before chunks are expanded."""
    rule: str | None = None
    message: str | None = None
    messages: list[JsonObject]
    state: Any
    ended: bool
    """Whether the last run has its ending. The official client accepts a stream that just stops."""


def judge(events: Iterable[Any], messages: Iterable[JsonObject] = (), state: Any = None) -> Verdict:
    """For a refused stream, the verdict's messages and state are those just before the refused event."""
    expander, stream = Expander(), Stream(messages, state)
    refusal: dict[str, Any] = {}
    for index, event in enumerate(events):
        try:
            for expanded in expander.feed(event) if isinstance(event, dict) else [event]:
                stream.feed(encode(expanded))
        except ProtocolError as error:
            refusal = {"index": index, "rule": error.details.get("rule", "invalid-json"), "message": error.message}
            break
    return Verdict(valid=not refusal, messages=stream.messages, state=stream.state, ended=stream.ended, **refusal)


def read_recording(data: bytes) -> list[Any]:
    """The events in SSE, JSON Lines or a JSON array. Raises RequestError, naming the line."""
    lines = _LINE_END.split(_decode_text(data))
    content = [(number, line) for number, line in enumerate(lines, 1) if line.strip() and not _is_comment(line)]
    if not content:
        return []
    first = content[0][1].lstrip()
    if first.startswith("["):
        return list(_parse("\n".join("" if _is_comment(line) else line for line in lines), 1))
    frames = _sse_frames(lines) if first.partition(":")[0] in _SSE_FIELDS else content
    return [_parse(text, number) for number, text in frames]


def _decode_text(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # Windows PowerShell saves redirected output as UTF-16
    except UnicodeDecodeError as error:
        raise _unreadable(data.count(b"\n", 0, error.start) + 1, "is not UTF-8 text") from error


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith((":", "#", "//"))


def _sse_frames(lines: list[str]) -> Iterator[tuple[int, str]]:
    data: list[str] = []
    first = 0
    for number, line in enumerate([*lines, ""], 1):
        field, _, value = line.strip().partition(":")
        if field == "data":
            first = first if data else number
            data.append(value)
        elif not line.strip():
            if any(data):
                yield first, "\n".join(data)
            data = []
        elif field not in _SSE_FIELDS and not _is_comment(line):
            raise _unreadable(number, "is not an SSE field: it should start with `data:`")


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _unreadable(first_line + error.lineno - 1, f"is not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError):
        raise _unreadable(first_line, "starts JSON that is too deep, or has a number that is too long") from None


def _unreadable(line: int, problem: str) -> RequestError:
    return RequestError(f"Line {line} {problem}.", code="INVALID_JSON", details={"line": line})
