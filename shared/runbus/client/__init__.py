"""Starts, streams and awaits runs, over NATS or HTTP."""

from runbus.client.blocking import SyncClient
from runbus.client.client import Client
from runbus.client.outcome import Event, Outcome
from runbus.client.request import Request

__all__ = ["Client", "Event", "Outcome", "Request", "SyncClient"]
