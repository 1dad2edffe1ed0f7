"""Real brokers and real services, as separate processes on loopback, for tests and benchmarks."""

from tests.stack.bare import bare
from tests.stack.processes import Broker, Service, Stack, eventually, free_port, wait_until
from tests.stack.talking import Caller, Stream, code_of, path_of, request_body, text_of, types_of

__all__ = [
    "Broker",
    "Caller",
    "Service",
    "Stack",
    "Stream",
    "bare",
    "code_of",
    "eventually",
    "free_port",
    "path_of",
    "request_body",
    "text_of",
    "types_of",
    "wait_until",
]
