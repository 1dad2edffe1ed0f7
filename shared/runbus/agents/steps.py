"""Steps: work whose start and result are in the log, so that another attempt does not do it again."""

import asyncio
import functools
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import anyio
import msgspec
from msgspec import Raw

from runbus.agents.output import Output, Scope, current_scope
from runbus.errors import AgentError, RunbusError, SerializationError, ToolExecutionError, error_from_dict
from runbus.errors.classifier import classify
from runbus.lifecycle.records import Assignment, StepNote
from runbus.protocol import JsonObject, encode
from runbus.runtime.traces import span

_THREADS = 1000
_DELTA_EVENTS = (
    b'{"type":"TEXT_MESSAGE_CONTENT",',
    b'{"type":"TOOL_CALL_ARGS",',
    b'{"type":"REASONING_MESSAGE_CONTENT",',
)


class HandOn(BaseException):
    """Unwinds a resumable agent between two steps, because its host is shutting down."""


class Steps:
    def __init__(self, assignment: Assignment, output: Output, *, resumable: bool) -> None:
        self._output, self._resumable = output, resumable
        self._notes = {note.path: note for note in assignment.steps}
        done = {path for path, note in self._notes.items() if note.done}
        self._to_replay = {path for path in done if not any(parent in done for parent in _parents(path))}
        self._running = 0
        self.draining = False
        if not self._to_replay:
            output.go_live()

    async def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        idempotent: bool,
        key_for: Callable[[str], str],
    ) -> Any:
        parent = self._output.scope
        count = parent.step_names[name] = parent.step_names.get(name, 0) + 1
        path = f"{parent.path}/{name.replace('%', '%25').replace('/', '%2F')}#{count}"
        returns, wants_key = _signature(function)
        note = self._notes.get(path)
        if note and note.done:
            return self._replay(note, returns)
        if note and not note.failure and not idempotent:
            self._output.go_live()
            message = f"The step {name!r} was cut off, and it is not known whether it took effect."
            raise ToolExecutionError(message, code="OUTCOME_UNKNOWN", details={"step": name, "key": key_for(path)})
        if self.draining and self._resumable and not self._running:
            raise HandOn
        if wants_key:
            kwargs = {"idempotency_key": key_for(path)} | kwargs
        self._running += 1
        try:
            with span(f"step {name}", {"runbus.step.idempotent": idempotent}):
                await self._output.outlet.store(StepNote(path))  # also how a host learns that it has been replaced
                self._output.go_live()
                return await self._perform(
                    Scope(self._output.outlet, path), parent, function, args, kwargs, returns, idempotent
                )
        finally:
            self._running -= 1

    async def _perform(
        self,
        scope: Scope,
        parent: Scope,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        returns: Any,
        idempotent: bool,
    ) -> Any:
        reset = current_scope.set(scope)
        try:
            result = encode(await _call(function, args, kwargs))
            value = _decode(result, returns)
            self._output.end_chunks()
        except Exception as error:
            if self._resumable and not self._output.outlet.closed and (note := _failure_note(scope, error, idempotent)):
                await self._output.outlet.store(note)
            raise
        finally:
            current_scope.reset(reset)
            parent.events += scope.events
        kept = StepNote(scope.path, True, Raw(result), events=_joined(scope.events)) if self._resumable else None
        await self._output.outlet.store(kept or StepNote(scope.path, done=True))
        return value

    def _replay(self, note: StepNote, returns: Any) -> Any:
        self._output.replay([bytes(event) for event in note.events])
        self._to_replay.discard(note.path)
        if not self._to_replay:
            self._output.go_live()
        if note.failure:
            raise _revived(note.failure)
        return _decode(bytes(note.result), returns)


def _failure_note(scope: Scope, error: Exception, idempotent: bool) -> StepNote | None:
    """A lasting failure is the step's result. After a passing one it runs again, if that is known to be safe."""
    known = error if isinstance(error, RunbusError) else classify(error)
    if known is None or not known.retryable:
        kind = type(error)
        failure = (
            known.to_dict() if known else {"module": kind.__module__, "class": kind.__qualname__, "text": str(error)}
        )
        return StepNote(scope.path, True, failure=msgspec.json.decode(encode(failure)), events=_joined(scope.events))
    # Raising a retryable error of ours says that nothing happened. A timeout from some HTTP client says no such thing.
    refused = known is error or known.code == "RATE_LIMIT"
    return StepNote(scope.path, failure={"code": known.code}) if refused or idempotent else None


def _revived(failure: JsonObject) -> Exception:
    """An exception that the agent's `except` clauses take as they took the first."""
    if "code" in failure:
        return error_from_dict(failure)
    kind = getattr(sys.modules.get(failure["module"]), failure["class"], None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return kind.__new__(kind, failure["text"])
    return AgentError()


async def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    call = functools.partial(function, *args, **kwargs)
    value = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=_limiter(asyncio.get_running_loop()))
    return await value if inspect.isawaitable(value) else value


@functools.lru_cache(maxsize=1)
def _limiter(_: asyncio.AbstractEventLoop) -> anyio.CapacityLimiter:
    """The default allows 40 threads, which a few slow steps would use up."""
    return anyio.CapacityLimiter(_THREADS)


_signatures: dict[object, tuple[Any, bool]] = {}


def _signature(function: Callable[..., Any]) -> tuple[Any, bool]:
    """The return type, and whether the function takes `idempotency_key`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None:
        return Any, False
    if code not in _signatures:
        try:
            annotation = {"return": getattr(function, "__annotations__", {}).get("return", Any)}
            holder = type("Returns", (), {"__annotations__": annotation})
            returns = typing.get_type_hints(holder, function.__globals__)["return"]
        except NameError as error:
            raise SerializationError(f"The return type of {function.__name__} cannot be resolved: {error}.") from error
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        _signatures[code] = returns, "idempotency_key" in names
    return _signatures[code]


def _decode(data: bytes, returns: Any) -> Any:
    """The first attempt gets its result from JSON too, so that no attempt sees what another could not."""
    try:
        return msgspec.json.decode(data, type=returns, dec_hook=_from_json)
    except (msgspec.ValidationError, TypeError) as error:
        raise SerializationError(f"A step's result does not fit its return type: {error}.") from error


def _from_json(kind: type[Any], value: Any) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    raise TypeError(f"{kind.__name__} cannot be read from JSON")


def _parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts))]


def _joined(events: list[bytes]) -> list[Raw]:
    """The same events with each run of deltas as one, which stores a long answer at its own size."""
    groups: list[tuple[bytes, list[bytes]]] = []
    for event in events:
        head, marker, rest = event.partition(b',"delta":"')
        text = rest[:-2]
        is_plain = event.startswith(_DELTA_EVENTS) and rest.endswith(b'"}') and b'",' not in text
        if is_plain and groups and groups[-1][0] == head + marker:
            groups[-1][1].append(text)
        else:
            groups.append((head + marker, [text]) if is_plain else (event, []))
    return [Raw(head + b"".join(texts) + b'"}' if texts else head) for head, texts in groups]
