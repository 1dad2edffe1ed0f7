"""Stops admission before a store is full, so that the runs already accepted can still end."""

from runbus.broker.broker import Broker
from runbus.broker.connection import Unavailable
from runbus.broker.streams import STORES
from runbus.runtime.logs import log
from runbus.verifier import metrics

ADMISSION_SHARE = 0.8


class Capacity:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.full: list[str] = []

    def check(self) -> None:
        if self.full:
            raise Unavailable(f"New runs are refused for now: the {self.full[0]} store is nearly full.")

    async def measure(self) -> None:
        full = []
        for store in STORES:
            info = await self._broker.jetstream.call(f"STREAM.INFO.{store.stream(self._broker.namespace)}")
            used, cap = info["state"]["bytes"], info["config"]["max_bytes"]
            metrics.STORE_USED.labels(store.name).set(used)
            metrics.STORE_CAP.labels(store.name).set(cap)
            if store.needs_room and 0 < cap * ADMISSION_SHARE <= used:
                full.append(store.name)
        if full != self.full:
            log.error("store.nearly_full", stores=full, fix="Raise store_bytes.") if full else log.info(
                "store.has_room"
            )
        self.full = full
