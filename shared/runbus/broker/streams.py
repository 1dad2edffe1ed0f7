"""Every stream that runbus keeps. Creating them is safe from many processes at once, and never drops data."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from runbus.broker.connection import Unavailable
from runbus.broker.jetstream import NO_STREAM, JetStream, Refusal
from runbus.broker.settings import StoreSettings
from runbus.runtime.logs import log
from runbus.runtime.settings import invalid

_NAME_IN_USE, _NO_PEERS = 10058, 10005
_FORMING_SECONDS = 60.0
_DEDUPE_SECONDS = 120.0
_CHANGEABLE = ("max_bytes", "max_age", "duplicate_window", "max_msgs_per_subject", "num_replicas", "allow_direct")


@dataclass(frozen=True)
class Store:
    name: str
    subjects: str
    """Below the namespace. `{owner}` and `{thread}` mark the words that erasure and deletion go by."""
    share: float
    """Of `store_bytes`. The shares add up to no more than one."""
    kept: Literal["keep_events", "keep_results"] | None = None
    needs_room: bool = False
    """Whether new runs are refused once this is nearly full, so that accepted ones can still end."""
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def word(self) -> str:
        return self.subjects.partition(".")[0]

    def stream(self, namespace: str) -> str:
        return f"{namespace}_{self.name}".upper()

    def filter(self, namespace: str, owner: str = "*", thread: str = "*") -> str:
        return f"{namespace}.{self.subjects.format(owner=owner, thread=thread)}"

    def wanted(self, settings: StoreSettings) -> dict[str, Any]:
        namespace = settings.namespace
        age = getattr(settings, self.kept) if self.kept else 0
        config = {
            "name": self.stream(namespace),
            "subjects": [self.filter(namespace)],
            "storage": "file",
            "discard": "new",
            "num_replicas": settings.replicas,
            "allow_direct": settings.replicas == 1,
            "max_bytes": int(settings.store_bytes * self.share),
            "max_age": int(age * 1e9),
            "duplicate_window": int(min(age or _DEDUPE_SECONDS, _DEDUPE_SECONDS) * 1e9),
        }
        if self is LOG:
            config["republish"] = {"src": f"{namespace}.log.>", "dest": f"{namespace}.events.>"}
        if self is REQUESTS:
            config |= {"max_msgs_per_subject": settings.max_backlog, "discard_new_per_subject": True}
        return config | self.config


_QUEUE = {"retention": "workqueue"}
_LATEST = {"max_msgs_per_subject": 1}

REQUESTS = Store("requests", "run.>", 0.08, config=_QUEUE)
READY = Store("ready", "ready.*.{owner}", 0.015, needs_room=True, config=_QUEUE)
CONTROL = Store("control", "control.{owner}.{thread}.*", 0.01, "keep_events", config={"discard": "old"})
LOG = Store("log", "log.{owner}.{thread}.*", 0.47, "keep_events", needs_room=True)
PAYLOADS = Store("payloads", "payload.{owner}.{thread}.*", 0.09, "keep_events", needs_room=True)
THREADS = Store("threads", "thread.{owner}.{thread}", 0.09, needs_room=True, config=_LATEST)
HISTORIES = Store("histories", "history.{owner}.{thread}", 0.09, needs_room=True)
EXPIRIES = Store("expiries", "expiry.{owner}", 0.01, needs_room=True, config=_QUEUE)
RESULTS = Store("results", "results.*.*.*.{owner}", 0.06, "keep_results", needs_room=True)
INPUTS = Store("inputs", "input.{owner}.{thread}.*", 0.025, "keep_results", config={"discard": "old"})
CALLS = Store("calls", "call.{owner}.{thread}.*", 0.015, "keep_events", config={"discard": "old"})
QUOTAS = Store("quotas", "quota.{owner}", 0.004, "keep_events", config=_LATEST | {"discard": "old"})
PROFILES = Store("profiles", "profile.{owner}", 0.01, config=_LATEST)
AGENTS = Store("agents", "agent.*", 0.001, config=_LATEST)
SENDS = Store("sends", "send.*", 0.005)
OUTBOX = Store("outbox", "outbox.*.*.*.{owner}", 0.016)
RECEIPTS = Store("receipts", "receipt.*.{owner}", 0.007, "keep_results", config=_LATEST | {"discard": "old"})
CONTACTS = Store("contacts", "contact.{owner}", 0.0015, "keep_results", config=_LATEST | {"discard": "old"})
CHANNELS = Store("channels", "channel.*", 0.0005, config=_LATEST | {"discard": "old"})

STORES = (
    REQUESTS,
    READY,
    CONTROL,
    LOG,
    PAYLOADS,
    THREADS,
    HISTORIES,
    EXPIRIES,
    RESULTS,
    INPUTS,
    CALLS,
    QUOTAS,
    PROFILES,
    AGENTS,
    SENDS,
    OUTBOX,  # erased before RECEIPTS: whoever writes a receipt then looks whether its message is still there
    RECEIPTS,
    CONTACTS,
    CHANNELS,
)


async def ensure_streams(jetstream: JetStream, settings: StoreSettings, *, update: bool) -> None:
    for store in STORES:
        try:
            await _ensure(jetstream, store.wanted(settings), update)
        except Refusal as refusal:
            name = "replicas" if "replicas" in refusal.message or "peers" in refusal.message else "store_bytes"
            raise invalid(name, f"stream {store.stream(settings.namespace)}: {refusal.message}") from refusal


async def _find_or_create(jetstream: JetStream, wanted: dict[str, Any]) -> dict[str, Any]:
    give_up = time.monotonic() + _FORMING_SECONDS
    while True:
        try:
            return await jetstream.info(wanted["name"])
        except Refusal as refusal:
            if refusal.number != NO_STREAM:
                raise
        try:
            return await jetstream.call(f"STREAM.CREATE.{wanted['name']}", wanted, patience=0)
        except Unavailable:  # also how it looks when this service's NATS user must leave the creating to a verifier
            await asyncio.sleep(0.25)
        except Refusal as refusal:
            if refusal.number == _NO_PEERS and "storage" not in refusal.message and time.monotonic() < give_up:
                log.warning("stream.no_peers", stream=wanted["name"], reason=refusal.message)  # it may still be forming
                await asyncio.sleep(1)
            elif refusal.number != _NAME_IN_USE:  # another service made it first, with settings of its own
                raise


async def _ensure(jetstream: JetStream, wanted: dict[str, Any], update: bool) -> None:
    name = wanted["name"]
    info = await _find_or_create(jetstream, wanted)
    present, state = info["config"], info["state"]
    wanted["allow_direct"] &= present["num_replicas"] == 1
    changes = {key: wanted[key] for key in _CHANGEABLE if key in wanted and wanted[key] != present[key]}
    # The broker meets a lower cap by dropping messages, and fewer copies are never what a default should bring.
    least = {"max_bytes": state["bytes"] * 2, "num_replicas": present["num_replicas"]}
    least["max_msgs_per_subject"] = state["messages"]
    for key in [key for key, value in changes.items() if key in least and value < min(least[key], present[key])]:
        if update:
            log.warning("stream.not_shrunk", stream=name, setting=key, present=present[key], wanted=changes[key])
        del changes[key]
    if update and changes:
        await jetstream.call(f"STREAM.UPDATE.{name}", present | changes)
        log.info("stream.updated", stream=name, **changes)
