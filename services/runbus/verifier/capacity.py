"""Stops admission before a store is full, so that the runs already accepted can still end."""

import itertools

from runbus.broker.broker import Broker
from runbus.broker.connection import Unavailable
from runbus.broker.streams import STORES
from runbus.runtime.logs import log
from runbus.verifier import metrics

ADMISSION_SHARE = 0.8
_ROUNDS_FOR_THE_REST = 10


class Capacity:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._rounds = itertools.count()
        self.full: list[str] = []

    def check(self) -> None:
        if self.full:
            raise Unavailable(f"New runs are refused for now: the {self.full[0]} store is nearly full.")

    async def measure(self) -> None:
        """Call this every second. The stores that only metrics ask about are looked at less often."""
        is_thorough, full = next(self._rounds) % _ROUNDS_FOR_THE_REST == 0, []
        for store in STORES:
            if store.needs_room or is_thorough:
                info = await self._broker.jetstream.info(store.stream(self._broker.namespace))
                used, cap = info["state"]["bytes"], info["config"]["max_bytes"]
                metrics.STORE_USED.labels(store.name).set(used)
                metrics.STORE_CAP.labels(store.name).set(cap)
                if store.needs_room and 0 < cap * ADMISSION_SHARE <= used:
                    full.append(store.name)
        if full and full != self.full:
            log.error("store.nearly_full", stores=full, fix="Raise store_bytes.")
        elif self.full and not full:
            log.info("store.has_room")
        self.full = full
