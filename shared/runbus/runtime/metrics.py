"""The metrics that all services share. Each service declares its own beside its code."""

import prometheus_client
from prometheus_client import Counter, Gauge

from runbus.errors import CATALOGUE

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

NO_AGENT = "-"
"""The `agent` label where a request named none that is registered."""
OTHER_CODE = "OTHER"
"""The `code` label of every code that is an agent's own, since agents can make up any number of them."""
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600, 3600)

ERRORS = Counter("runbus_errors", "Failed runs and refused requests.", ["service", "agent", "code"])
RETRIES = Counter("runbus_retries", "Operations that were tried again.", ["service", "reason"])
TASKS = Gauge("runbus_tasks", "Tasks on the event loop.")
BROKER_CONNECTED = Gauge("runbus_broker_connected", "1 while the service is connected to NATS.", ["service"])


def count_error(service: str, agent: str, code: str) -> None:
    ERRORS.labels(service, agent, code if code in CATALOGUE else OTHER_CODE).inc()


def expect_errors(service: str, agent: str) -> None:
    """Create each code's series at zero: `increase()` misses a first error whose series starts at one."""
    for code in (*(entry.code for entry in CATALOGUE.values() if entry.kind != "abort"), OTHER_CODE):
        ERRORS.labels(service, agent, code)
