"""Runs tools in a business's own backend, which connects out to delivery and needs no access to NATS."""

from runbus.worker.sending import OutboundMessage
from runbus.worker.worker import Worker

__all__ = ["OutboundMessage", "Worker"]
