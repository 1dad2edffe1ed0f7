"""Each call to a model as metrics, a call record and a span. None of them holds a prompt, an answer or a key."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from prometheus_client import Counter, Gauge, Histogram

from runbus.agents import Run
from runbus.errors import CATALOGUE, RunbusError
from runbus.errors.classifier import PROVIDER_KINDS
from runbus.models.answer import Draft
from runbus.models.endpoint import Endpoint
from runbus.runtime.metrics import LATENCY_BUCKETS, RETRIES

_MODEL = ["provider", "model"]
CALLS = Counter("runbus_model_calls", "Requests to a model, by OK or the error's code.", [*_MODEL, "outcome"])
TOKENS = Counter("runbus_model_tokens", "Tokens that providers reported.", [*_MODEL, "type"])
DURATION = Histogram("runbus_model_call_seconds", "Time that a request took.", _MODEL, buckets=LATENCY_BUCKETS)
FIRST_OUTPUT = Histogram("runbus_model_first_output_seconds", "Time to first output.", _MODEL, buckets=LATENCY_BUCKETS)
FALLBACKS = Counter("runbus_model_fallbacks", "Calls that went on from this model to the next.", _MODEL)
COMPACTIONS = Counter("runbus_model_compactions", "Summaries made to fit this model's window.", _MODEL)
BREAKER_OPEN = Gauge("runbus_model_breaker_open", "1 from when a model is given up on until it answers.", _MODEL)

_GEN_AI_NAMES = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_tracer = trace.get_tracer("runbus.models")


def labels_of(endpoint: Endpoint) -> tuple[str, str]:
    return endpoint.provider, endpoint.model


def expect_calls(endpoint: Endpoint) -> None:
    """Create each series at zero: `increase()` misses a first event whose series starts at one."""
    failures = [entry for entry in CATALOGUE.values() if entry.kind in PROVIDER_KINDS]
    for outcome in ("OK", "CANCELLED", *(entry.code for entry in failures)):
        CALLS.labels(*labels_of(endpoint), outcome)
    for entry in failures:
        if entry.retryable:
            RETRIES.labels("host", entry.code)
    for direction in ("input", "output"):
        TOKENS.labels(*labels_of(endpoint), direction)
    for metric in (FALLBACKS, COMPACTIONS, BREAKER_OPEN, DURATION, FIRST_OUTPUT):
        metric.labels(*labels_of(endpoint))


@contextmanager
def observed(run: Run, endpoint: Endpoint, purpose: str, attempt: int, draft: Draft) -> Iterator[None]:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _GEN_AI_NAMES.get(endpoint.provider, endpoint.provider),
        "gen_ai.request.model": endpoint.model,
        "gen_ai.conversation.id": run.thread_id,
        "runbus.model.purpose": purpose,
    }
    started, outcome = time.monotonic(), "CANCELLED"
    with _tracer.start_as_current_span(
        f"chat {endpoint.model}",
        kind=trace.SpanKind.CLIENT,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
            outcome = "OK"
        except Exception as error:
            outcome = error.code if isinstance(error, RunbusError) and error.code in CATALOGUE else "INTERNAL"
            span.set_attribute("error.type", outcome)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            seconds = time.monotonic() - started
            call = {"purpose": purpose, "provider": endpoint.provider, "model": endpoint.model, "attempt": attempt}
            tokens = _count_tokens(run, endpoint, draft, span)
            ending = {"finishReason": draft.finish_reason} if draft.finish_reason else {}
            run.record("model", {**call, "outcome": outcome, "durationMs": round(seconds * 1000), **tokens, **ending})
            span.set_attribute("runbus.model.attempt", attempt)
            if draft.finish_reason:
                span.set_attribute("gen_ai.response.finish_reasons", [draft.finish_reason])
            CALLS.labels(*labels_of(endpoint), outcome).inc()
            DURATION.labels(*labels_of(endpoint)).observe(seconds)
            if draft.first_output_at:
                FIRST_OUTPUT.labels(*labels_of(endpoint)).observe(draft.first_output_at - started)


def _count_tokens(run: Run, endpoint: Endpoint, draft: Draft, span: trace.Span) -> dict[str, int]:
    """Failed calls count too: the provider bills them."""
    if draft.usage is None:
        return {}
    run.add_usage(draft.usage)
    counts = {"input": draft.usage.input_tokens or 0, "output": draft.usage.output_tokens or 0}
    for direction, count in counts.items():
        TOKENS.labels(*labels_of(endpoint), direction).inc(count)
        span.set_attribute(f"gen_ai.usage.{direction}_tokens", count)
    return {f"{direction}Tokens": count for direction, count in counts.items()}
