"""Steps: work whose start and outcome are in the log, so that another attempt does not do it again."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from runbus.agents.calling import Call
from runbus.agents.failures import describe, revive
from runbus.agents.output import Output, Scope, current_scope
from runbus.errors import ServiceError, ToolExecutionError
from runbus.lifecycle.records import Assignment, Ending, StepNote
from runbus.protocol import StateSnapshot, encode
from runbus.runtime.traces import span

HANDED_ON = Ending(ServiceError(code="HOST_LOST").to_event(), may_retry=True, handed_on=True)

_SIBLINGS_SECONDS = 30.0  # for running steps to finish before a retry
_CLAIMANT_SECONDS = 5.0  # for the call that a stored step belongs to
_CAUGHT_SECONDS = 0.1  # after which an exception that has not ended the run must have been caught
_STATE_EVENTS = (b'{"type":"STATE_SNAPSHOT"', b'{"type":"STATE_DELTA"')
_DELTA_EVENTS = (
    b'{"type":"TEXT_MESSAGE_CONTENT",',
    b'{"type":"TOOL_CALL_ARGS",',
    b'{"type":"REASONING_MESSAGE_CONTENT",',
)


class Unwind(BaseException):
    """Stops an agent between two steps, because its run goes on in another attempt."""


class Steps:
    def __init__(self, assignment: Assignment, output: Output, key_for: Callable[[str], str], *, resumable: bool):
        self._output, self._key_for, self.resumable = output, key_for, resumable
        self._unasked = {note.path: note for note in assignment.steps}
        done = {note.path for note in assignment.steps if note.done}
        self._to_replay = {path for path in done if not any(parent in done for parent in _parents(path))}
        self._order = max((note.order for note in assignment.steps), default=0)
        self._state_order = 0
        self._running = Counter[asyncio.Task[Any] | None]()
        self._unstored: list[StepNote] = []
        self._failures: list[tuple[StepNote, Exception]] = []
        self._fresh_failures = 0
        """Where in `_failures` those begin that no step has started after."""
        self._closing = self.draining = False
        if not self._to_replay:
            output.go_live()

    async def run(self, name: str, call: Call, *, idempotent: bool) -> Any:
        outlet, parent = self._output.outlet, self._output.scope
        _ = call.decoder
        stem = f"{parent.path}/{name.replace('%', '%25').replace('/', '%2F').replace('@', '%40')}"
        # Tasks reach their steps in another order each time, so there a step is known by its arguments as well.
        is_concurrent = self.resumable and asyncio.current_task() is not parent.task
        label = f"{stem}@{call.fingerprint()}" if is_concurrent else stem
        parent.step_names[label] = count = parent.step_names.get(label, 0) + 1
        note = self._unasked.pop(path := f"{label}#{count}", None)
        if note and note.done:
            return self._replay(note, call)
        is_doubtful = not note.failure if note else is_concurrent and not idempotent and await self._has_twin(stem)
        if is_doubtful and not idempotent:
            self._output.go_live()
            cause = "was cut off" if note else "began with other arguments in an earlier attempt"
            message = f"The step {name!r} {cause}, and it is not known whether it took effect."
            raise ToolExecutionError(
                message, code="OUTCOME_UNKNOWN", details={"step": name, "key": self._key_for(path)}
            )
        if self._closing and not parent.path:
            raise Unwind
        if self.draining and self.resumable and not self._running:
            self._store_failures()
            outlet.end(HANDED_ON)  # now, because `gather` can swallow the exception
            raise Unwind

        task, scope = asyncio.current_task(), Scope(outlet, path, parent.is_concurrent or is_concurrent)
        self._running[task] += 1
        self._fresh_failures = len(self._failures)
        try:
            with span(f"step {name}", {"runbus.step.idempotent": idempotent}):
                await self._store(StepNote(path))  # also how a host learns that it has been replaced
                self._output.go_live()
                return await self._perform(call, scope, parent, idempotent)
        finally:
            self._running -= Counter([task])

    async def prepare_retry(self, cause: BaseException) -> None:
        """Let running steps finish, and have those run again whose passing failure the agent has not moved on from."""
        self._closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_SIBLINGS_SECONDS):
                while self._running:
                    await asyncio.sleep(0.01)
        causes, link = [cause], cause
        while (earlier := link.__cause__ or link.__context__) and earlier not in causes:
            causes.append(link := earlier)
        self._store_failures()
        for index, (note, error) in enumerate(self._failures):
            if note.failure and note.failure["passing"] and (index >= self._fresh_failures or error in causes):
                self._output.outlet.note(
                    StepNote(note.path, failure={"passing": True} if note.failure["repeatable"] else None)
                )

    def abandon(self) -> None:
        """Cancel the steps that `gather` has left running behind an agent that is over."""
        for task in self._running:
            if task and task is not asyncio.current_task():
                task.cancel()

    async def _perform(self, call: Call, scope: Scope, parent: Scope, idempotent: bool) -> Any:
        scope.task, had_open_chunks = asyncio.current_task(), self._output.has_open_chunks
        reset = current_scope.set(scope)
        try:
            result = encode(await call.make(self._key_for(scope.path)))
            value = call.read(result)
            if not had_open_chunks:
                self._output.end_chunks()
        except Exception as error:
            if self.resumable:
                # Not stored at once: the text of an exception that ends the run belongs in no record.
                note = replace(self._outcome(scope), failure=describe(error, idempotent=idempotent))
                self._failures.append((note, error))
                self._unstored.append(note)
                asyncio.get_running_loop().call_later(_CAUGHT_SECONDS, self._store_failures)
            raise
        finally:
            current_scope.reset(reset)
            parent.events += scope.events
        done = replace(self._outcome(scope), result=Raw(result)) if self.resumable else StepNote(scope.path, done=True)
        await self._store(done)
        return value

    def _outcome(self, scope: Scope) -> StepNote:
        events, self._order = scope.events, self._order + 1
        if scope.is_concurrent and any(event.startswith(_STATE_EVENTS) for event in events):
            # Its patches fit only in the order in which they met those of other steps, so the state itself is kept.
            events = [event for event in events if not event.startswith(_STATE_EVENTS)]
            state = Raw(encode(StateSnapshot(snapshot=self._output.state)))
            return StepNote(scope.path, done=True, events=_joined(events), state=[state], order=self._order)
        return StepNote(scope.path, done=True, events=_joined(events), order=self._order)

    def _replay(self, note: StepNote, call: Call) -> Any:
        self._output.replay([bytes(event) for event in note.events])
        if note.state and note.order > self._state_order:
            self._state_order = note.order
            self._output.replay([bytes(event) for event in note.state])
        self._to_replay.discard(note.path)
        if not self._to_replay:
            self._output.go_live()
        if note.failure is None:
            self._fresh_failures = len(self._failures)
            return call.read(bytes(note.result))
        self._failures.append((note, error := revive(note.failure)))
        raise error

    async def _has_twin(self, stem: str) -> bool:
        """Whether a stored step of this name stays unasked for, so that it may be this one with changed arguments."""
        twins = [path for path in self._unasked if path.startswith(f"{stem}@") and "/" not in path[len(stem) :]]
        deadline = asyncio.get_running_loop().time() + _CLAIMANT_SECONDS
        while (
            twins := [path for path in twins if path in self._unasked]
        ) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
        return bool(twins)

    async def _store(self, note: StepNote) -> None:
        self._store_failures()
        await self._output.outlet.store(note)

    def _store_failures(self) -> None:
        for note in self._unstored:
            self._output.outlet.note(note)
        self._unstored.clear()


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
