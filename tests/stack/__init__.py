"""Real brokers and real services, as separate processes on loopback, for tests and benchmarks."""

from tests.stack.processes import Broker, Service, Stack, eventually, free_port, wait_until
from tests.stack.talking import Caller, Stream, request_body

__all__ = ["Broker", "Caller", "Service", "Stack", "Stream", "eventually", "free_port", "request_body", "wait_until"]
