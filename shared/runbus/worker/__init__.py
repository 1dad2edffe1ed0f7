"""Runs tools in a business's own backend, which connects out to delivery and needs no access to NATS."""

from runbus.worker.worker import Worker

__all__ = ["Worker"]
