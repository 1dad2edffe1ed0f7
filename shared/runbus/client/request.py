"""A run request whose ids are settled before it is sent, so that sending it again is safe."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from runbus.errors import RequestError
from runbus.lifecycle.options import Limits, OnBusy, OnDisconnect
from runbus.lifecycle.request import Caller, Envelope, Identity, Overrides, RunBody, decode, identify
from runbus.protocol import encode

Input = str | Sequence[Any] | Mapping[str, Any] | None
"""A user's text, a list of messages, or a whole request as the wire has it."""


class Options(TypedDict, total=False):
    """Members of the request, and of its `runbus` member, under their Python names."""

    thread_id: str | None
    run_id: str | None
    parent_run_id: str | None
    state: Any
    tools: Sequence[Any]
    context: Sequence[Any]
    forwarded_props: Any
    resume: Sequence[Any]
    on_busy: OnBusy | None
    on_disconnect: OnDisconnect | None
    history: Literal["append", "replace"] | None
    reply_to: Mapping[str, str] | None


@dataclass(frozen=True, slots=True)
class Request:
    agent: str
    body: bytes
    identity: Identity


def prepare(agent: str, given: Input, options: Options, owner: str | None, limits: Limits) -> Request:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(f"There is no option {unknown.pop()!r}. The options are {', '.join(Options.__annotations__)}.")
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    value: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"messages": given or []}
    value |= _members(RunBody, options)
    if overrides := _members(Overrides, options):
        if not isinstance(named := value.get("runbus") or {}, Mapping):
            raise RequestError("The request's `runbus` member must be an object.")
        value["runbus"] = {**named, **overrides}
    if value.get("runId") is None:
        value["runId"] = uuid.uuid4().hex
    body = encode(value)
    return Request(agent, body, identify(decode(body, Envelope, limits), agent, Caller(owner=owner), seed=""))


def _members(shape: type[RunBody | Overrides], options: Mapping[str, Any]) -> dict[str, Any]:
    names = zip(shape.__struct_fields__, shape.__struct_encode_fields__, strict=True)
    return {on_wire: options[name] for name, on_wire in names if options.get(name) is not None}
