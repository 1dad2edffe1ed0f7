"""An assistant's tools, wherever they run, and how a call that was allowed is carried out."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from runbus.agents import Run
from runbus.assistant.remote import NO_WORKER, WorkerTools
from runbus.errors import ConfigError
from runbus.protocol import JsonObject
from runbus.runtime.backoff import Backoff
from runbus.runtime.metrics import RETRIES
from runbus.tools import Outcome, Tool, ToolContext, ToolSpec
from runbus.tools.outcome import failed
from runbus.tools.tool import by_name

UNKNOWN_OUTCOME = failed(
    "OUTCOME_UNKNOWN", "The call was cut off, and it is not known whether it took effect. Check before repeating it."
)
_CUT_OFF = ("TOOL_TIMEOUT", "TOOL_UNAVAILABLE")
_RETRY = Backoff(first=0.1, cap=5.0)


class Toolbox:
    def __init__(self, tools: Iterable[Tool[..., Any]], worker_tools: Sequence[str], retries: int) -> None:
        self._local, self._workers, self._retries = by_name(tools), WorkerTools(worker_tools), retries
        if both := set(self._local) & set(self._workers.names):
            raise ConfigError(f"{both.pop()!r} is both in tools and in worker_tools.")
        self.names = dict.fromkeys([*self._local, *self._workers.names]).keys()

    def spec(self, name: str) -> ToolSpec | None:
        """None also for a worker's tool that this host has not seen yet."""
        return self._local[name].spec if name in self._local else self._workers.specs.get(name)

    async def refresh(self, run: Run) -> None:
        await self._workers.refresh(run)

    async def perform(
        self, run: Run, spec: ToolSpec, arguments: JsonObject, context: ToolContext, *, may_have_begun: bool
    ) -> Outcome:
        """A write that was cut off is never called retryable: the model's next call would have another key."""
        retries = self._retries if spec.may_repeat else 0
        for failures in range(retries + 1):
            if local := self._local.get(spec.name):
                outcome = await local.invoke(arguments, context)
            else:
                outcome = await self._workers.invoke(run, spec, arguments, context)
            if not (outcome.error and outcome.error.retryable):
                return outcome
            may_have_begun |= outcome.code in _CUT_OFF and outcome is not NO_WORKER
            if failures < retries:
                RETRIES.labels("host", outcome.code).inc()
                await asyncio.sleep(_RETRY.delay(failures + 1))
        return UNKNOWN_OUTCOME if may_have_begun and spec.safety != "read" else outcome
