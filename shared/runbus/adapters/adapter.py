"""What every adapter shares."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from runbus.agents import AgentOptions, Run
from runbus.errors import ConfigError
from runbus.protocol import JsonObject

T = TypeVar("T")

FromRun: TypeAlias = Callable[[Run], T | Awaitable[T]]
PerRun: TypeAlias = T | FromRun[T]
"""A value, or a plain or async function that makes one for each run."""


class Adapter:
    def __init__(self, *, idempotent: bool) -> None:
        self._idempotent = idempotent

    def check_options(self, options: AgentOptions) -> None:
        if options.resumable and not self._idempotent:
            name = type(self).__name__
            raise ConfigError(
                f"{name} stores no steps, so a resumed run would call its tools again. If that is safe, "
                f"write {name}(..., idempotent=True); otherwise leave out `resumable`."
            )


def check_factory(name: str, factory: object) -> None:
    if factory is not None and not callable(factory):
        raise ConfigError(f"`{name}` must be a function of the run, so that runs share none: {name}=lambda run: ...")


async def for_run(given: object, run: Run) -> Any:
    value = given(run) if callable(given) else given
    return await value if inspect.isawaitable(value) else value


def request_for(run: Run, **changes: object) -> JsonObject:
    """The run's `RunAgentInput`, with only the answers that take effect: a repeated approval must not act twice."""
    sent, fresh = run.input, {answer.interrupt_id for answer in run.resume}
    required = {
        "threadId": run.thread_id,
        "runId": run.run_id,
        "messages": run.messages,
        "state": sent.state,
        "tools": sent.tools,
        "context": sent.context,
        "forwardedProps": {} if sent.forwarded_props is None else sent.forwarded_props,
    }
    optional = {
        "protocolVersion": sent.protocol_version,
        "parentRunId": sent.parent_run_id,
        "resume": [entry for entry in sent.resume if entry.interrupt_id in fresh],
    }
    return required | {name: value for name, value in optional.items() if value} | changes
