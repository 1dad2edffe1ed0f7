"""Each decision and each call as a metric, a call record and a log line. None of them holds arguments or results."""

from prometheus_client import Counter, Histogram

from runbus.agents import Run
from runbus.runtime.logs import log
from runbus.runtime.metrics import LATENCY_BUCKETS, RETRIES
from runbus.tools import Verdict
from runbus.tools.outcome import CODES

UNKNOWN_TOOL = "-"
"""The `tool` label where the model made a name up."""

_TOOL = ["agent", "tool"]
CALLS = Counter("runbus_tool_calls", "Results that the model was given, by OK or their code.", [*_TOOL, "outcome"])
DURATION = Histogram("runbus_tool_call_seconds", "Time that a tool ran, with retries.", _TOOL, buckets=LATENCY_BUCKETS)
DECISIONS = Counter("runbus_tool_decisions", "What the gates decided.", [*_TOOL, "gate", "decision"])
_DECISIONS = {
    "arguments": ("invalid", "ask", "deny"),
    "state": ("deny",),
    "guard": ("ask", "deny"),
    "policy": ("allow", "ask", "deny"),
    "approval": ("allow", "deny"),
}


def expect_calls(agent: str, tool: str) -> None:
    """Create each series at zero: `increase()` misses a first call whose series starts at one."""
    DURATION.labels(agent, tool)
    CALLS.labels(agent, UNKNOWN_TOOL, "FUNCTION_NOT_FOUND")
    for outcome in ("OK", "CANCELLED", *CODES):
        CALLS.labels(agent, tool, outcome)
    for gate, decisions in _DECISIONS.items():
        for decision in decisions:
            DECISIONS.labels(agent, tool, gate, decision)
    for code in ("HANDLER_ERROR", "TOOL_TIMEOUT", "TOOL_UNAVAILABLE"):
        RETRIES.labels("host", code)


def note_decision(run: Run, tool: str, call_id: str, verdict: Verdict) -> None:
    DECISIONS.labels(run.agent, tool, verdict.gate, verdict.decision).inc()
    decision = {"gate": verdict.gate, "decision": verdict.decision, "caller": run.caller}
    reason = {"reason": verdict.reason} if verdict.decision == "deny" else {}
    run.record("decision", {"tool": tool, "toolCallId": call_id, **decision, **reason})


def note_start(run: Run, tool: str) -> None:
    log.info("tool.start", tool=tool, **_whose(run))


def note_end(run: Run, tool: str, call_id: str, code: str, seconds: float | None = None) -> None:
    """`seconds` is None for a call that did not run here."""
    CALLS.labels(run.agent, tool, code).inc()
    milliseconds = round((seconds or 0) * 1000, 1)
    if seconds is not None:
        DURATION.labels(run.agent, tool).observe(seconds)
    run.record("tool", {"tool": tool, "toolCallId": call_id, "outcome": code, "durationMs": milliseconds})
    if code == "OK":
        log.info("tool.ok", tool=tool, duration_ms=milliseconds, **_whose(run))
    else:
        log.warning("tool.error", tool=tool, code=code, duration_ms=milliseconds, **_whose(run))


def _whose(run: Run) -> dict[str, str]:
    return {"agent": run.agent, "owner": run.owner, "thread": run.thread_id, "run": run.run_id}
