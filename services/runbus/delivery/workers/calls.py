"""The calls that one worker is running. Each is reported to its host exactly once."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from prometheus_client import Counter, Gauge

from runbus.broker.workers import Order, Report, WorkerLine
from runbus.tools import Outcome, ToolSpec
from runbus.tools.frames import Cancel, Frame, Invoke, Result
from runbus.tools.outcome import MOST_RESULT_BYTES, Failure, failed, succeeded

WORKERS = Gauge("runbus_workers", "Tool workers that are registered with this replica.")
CALLS = Counter("runbus_worker_calls", "Calls sent to workers, by OK, CANCELLED, LOST or their code.", ["outcome"])

_decode_invoke = msgspec.json.Decoder(Invoke).decode


class _Running(NamedTuple):
    reply: str
    deadline: asyncio.TimerHandle


class WorkerCalls:
    def __init__(
        self, worker: str, line: WorkerLine, send: Callable[[Frame], None], on_idle: Callable[[], None]
    ) -> None:
        self._worker, self._line, self._send, self._on_idle = worker, line, send, on_idle
        self._offers: dict[str, Callable[[], None]] = {}
        self.running: dict[str, _Running] = {}

    def offer(self, tools: list[ToolSpec]) -> None:
        """Take new calls of these tools, and of no others."""
        for withdraw in self._offers.values():
            withdraw()
        self._offers = {
            spec.name: self._line.offer(spec.name, self._worker, msgspec.json.encode(spec)) for spec in tools
        }

    def on_order(self, order: Order, reply: str) -> None:
        if order.kind == "call":
            self._begin(order.call, _decode_invoke(order.body), reply)
        elif order.call not in self.running:
            self._line.reply(reply, Report("lost"))
        elif order.kind == "ping":
            self._line.reply(reply, Report("running"))
        else:
            self._send(Cancel(id=order.call))
            self._end(order.call, Report("lost"), "CANCELLED")

    def on_result(self, result: Result) -> None:
        """One for a call that has timed out or was cancelled is dropped."""
        if result.id not in self.running:
            return
        if result.ok:
            outcome = succeeded(result.result, min(MOST_RESULT_BYTES, self._line.largest_body))
            outcome = msgspec.structs.replace(outcome, truncated=outcome.truncated or result.truncated)
        else:
            error = result.error or Failure()
            outcome = failed(error.code, error.message, retryable=error.retryable)
        self._report(str(result.id), outcome)

    def drop(self) -> None:
        self.offer([])
        for call in list(self.running):
            self._end(call, Report("lost"), "LOST")

    def _begin(self, call: str, invoke: Invoke, reply: str) -> None:
        if invoke.tool not in self._offers:
            return self._line.reply(reply, Report("refused"))
        deadline = asyncio.get_running_loop().call_later(invoke.timeout_seconds, self._time_out, call)
        self.running[call] = _Running(reply, deadline)
        self._send(msgspec.structs.replace(invoke, id=call))

    def _time_out(self, call: str) -> None:
        self._send(Cancel(id=call))
        self._report(call, failed("TOOL_TIMEOUT"))

    def _report(self, call: str, outcome: Outcome) -> None:
        self._end(call, Report("result", msgspec.Raw(msgspec.json.encode(outcome))), outcome.code)

    def _end(self, call: str, report: Report, outcome: str) -> None:
        reply, deadline = self.running.pop(call)
        deadline.cancel()
        CALLS.labels(outcome).inc()
        self._line.reply(reply, report)
        if not self.running:
            self._on_idle()
