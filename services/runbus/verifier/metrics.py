from functools import cache

from prometheus_client import Counter, Gauge, Histogram

from runbus.lifecycle.status import ENDED
from runbus.protocol import RULES
from runbus.runtime.metrics import LATENCY_BUCKETS, RETRIES, expect_errors

SERVICE = "verifier"

RUNS = Counter("runbus_runs", "Ended runs, counted by the verifier that wrote the ending.", ["agent", "status"])
STOPS = Counter("runbus_cancellations", "Runs that were stopped from outside.", ["agent", "code"])
VIOLATIONS = Counter("runbus_violations", "Events that were refused or dropped.", ["agent", "rule"])
RECOVERIES = Counter("runbus_recoveries", "Runs taken from a host, to go on in another attempt.", ["agent", "reason"])
ADOPTIONS = Counter("runbus_adoptions", "Running runs that were rebuilt from the log.")
EVENTS = Counter("runbus_events", "Events written to the log.")
ACTIVE = Gauge("runbus_runs_active", "Runs on a host that this verifier watches. Sum over replicas.", ["agent"])
QUEUE_DEPTH = Gauge("runbus_queue_depth", "Runs waiting for admission or a host. Take the max of replicas.", ["agent"])
HOSTS = Gauge("runbus_hosts", "Live hosts. Take the max of replicas.", ["agent"])
STORE_USED = Gauge("runbus_store_bytes", "Bytes in a stream.", ["store"])
STORE_CAP = Gauge("runbus_store_limit_bytes", "A stream's cap.", ["store"])
QUEUE_WAIT = Histogram("runbus_queue_wait_seconds", "From request to start.", ["agent"], buckets=LATENCY_BUCKETS)
FIRST_EVENT = Histogram(
    "runbus_first_event_seconds", "From request to the agent's first event.", ["agent"], buckets=LATENCY_BUCKETS
)
DURATION = Histogram("runbus_run_duration_seconds", "From start to ending.", ["agent"], buckets=LATENCY_BUCKETS)
COMMIT = Histogram("runbus_commit_seconds", "One append to the log, for a sample of them.", buckets=LATENCY_BUCKETS)


class _AgentSeries:
    """The series that each of an agent's runs touches. Looking one up by its labels costs more than updating it."""

    def __init__(self, agent: str) -> None:
        self.queue_wait, self.first_event = QUEUE_WAIT.labels(agent), FIRST_EVENT.labels(agent)
        self.duration = DURATION.labels(agent)
        self.runs = {status: RUNS.labels(agent, status) for status in ENDED}


of = cache(_AgentSeries)


def expect_agent(agent: str) -> None:
    """Create the agent's series at zero, so that the first of anything shows in `increase()`."""
    expect_errors(SERVICE, agent)
    for counter, values in (
        (STOPS, ("CANCELLED", "DISCONNECTED", "SUPERSEDED")),
        (RECOVERIES, ("host_lost", "handed_on", "error")),
        (VIOLATIONS, (*RULES, "other")),
    ):
        for value in values:
            counter.labels(agent, value)
    of(agent)
    for metric in (ACTIVE, QUEUE_DEPTH, HOSTS):
        metric.labels(agent)
    RETRIES.labels(SERVICE, "run")
