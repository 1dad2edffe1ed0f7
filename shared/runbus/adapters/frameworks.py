"""Runs a framework's AG-UI stream in this process, without letting it turn an exception into raw text."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar, cast

from ag_ui.core import BaseEvent, EventType, RunErrorEvent, RunFinishedEvent

T = TypeVar("T")


class _Escape(BaseException):
    """Carries an exception past a framework's `except Exception`, which would show and log its text."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def escape() -> Iterator[None]:
    """Wraps code that a framework calls, so that `relay` raises what it raises."""
    try:
        yield
    except Exception as error:
        raise _Escape(error) from None


async def escaping(native: AsyncIterator[T]) -> AsyncGenerator[T, None]:
    """The same for a framework's own events."""
    with escape():
        async with aclosing(cast(AsyncGenerator[T, None], native)):
            async for event in native:
                yield event


async def relay(events: AsyncIterator[BaseEvent], emit: Callable[[Any], Awaitable[None]]) -> RunFinishedEvent:
    """Emit all but the ending, which is returned."""
    ending = None
    try:
        async with aclosing(cast(AsyncGenerator[BaseEvent, None], events)):
            async for event in events:
                if event.type in (EventType.RUN_FINISHED, EventType.RUN_ERROR):
                    ending = event
                else:
                    await emit(event)
    except _Escape as escaped:
        failure = escaped.error
    else:
        if isinstance(ending, RunFinishedEvent):
            return ending
        failure = RuntimeError(ending.message if isinstance(ending, RunErrorEvent) else "The stream has no ending.")
    raise failure


def is_interrupt(ending: RunFinishedEvent) -> bool:
    return ending.outcome is not None and ending.outcome.type == "interrupt"
