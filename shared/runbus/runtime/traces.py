"""OpenTelemetry traces, set up by the standard `OTEL_*` variables. With no endpoint, nothing is imported or made."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import structlog

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_tracer: "Tracer | None" = None
_NOTHING = nullcontext()
_TRACEPARENT = re.compile(r"00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


@contextmanager
def exporting(service: str) -> Iterator[None]:
    global _tracer
    environment = os.environ
    endpoint = environment.get("OTEL_EXPORTER_OTLP_ENDPOINT") or environment.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if (
        not endpoint
        or environment.get("OTEL_SDK_DISABLED", "").lower() == "true"
        or environment.get("OTEL_TRACES_EXPORTER") == "none"
    ):
        yield
        return
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = {} if "OTEL_SERVICE_NAME" in environment else {"service.name": f"runbus-{service}"}
    provider = TracerProvider(resource=Resource.create(name))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    _tracer = provider.get_tracer("runbus")
    try:
        yield
    finally:
        provider.shutdown()


def span(name: str, attributes: Mapping[str, Any], parent: str = "") -> "AbstractContextManager[Span | None]":
    """A span under the current one, or under the `traceparent` given. Logs in the block carry its trace id."""
    return _NOTHING if _tracer is None else _span(_tracer, name, attributes, parent)


@contextmanager
def _span(tracer: "Tracer", name: str, attributes: Mapping[str, Any], parent: str) -> Iterator["Span"]:
    from opentelemetry import propagate, trace

    context = propagate.extract({"traceparent": parent}) if parent else None
    # An exception's text may hold anything, so only its code or class is recorded.
    with tracer.start_as_current_span(
        name, context, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        trace_id = trace.format_trace_id(current.get_span_context().trace_id)
        try:
            with structlog.contextvars.bound_contextvars(trace_id=trace_id):
                yield current
        except Exception as error:
            fail(current, str(getattr(error, "code", None) or type(error).__name__))
            raise


def fail(current: "Span | None", code: str) -> None:
    if current is not None:
        from opentelemetry.trace import StatusCode

        current.set_attribute("error.type", code)
        current.set_status(StatusCode.ERROR, code)


def traceparent_of(current: "Span | None", received: str) -> str:
    """What to pass on. With tracing off here, the caller's own goes through."""
    if current is None:
        return received if trace_id_in(received) else ""
    context = current.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def trace_id_in(traceparent: str) -> str:
    found = _TRACEPARENT.fullmatch(traceparent)
    return found[1] if found else ""
