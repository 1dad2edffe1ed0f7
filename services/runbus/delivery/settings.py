from dataclasses import dataclass

from runbus.broker.settings import StoreSettings
from runbus.delivery.access.settings import AccessSettings
from runbus.delivery.channels.settings import ChannelSettings
from runbus.runtime.service import ServiceSettings
from runbus.runtime.settings import Port, Seconds, SecondsOrZero, setting


@dataclass(frozen=True, kw_only=True)
class DeliverySettings(StoreSettings, ServiceSettings, AccessSettings, ChannelSettings):
    port: Port = setting(8080, "The public port.")
    keep_alive: Seconds = setting(
        15.0, "Seconds between comment frames on a silent stream; below any proxy's idle limit."
    )
    worker_drain: SecondsOrZero = setting(
        30.0, "Seconds that tool workers' calls get after SIGTERM, before delivery_drain begins."
    )
    delivery_drain: SecondsOrZero = setting(
        10.0, "Seconds that open requests get after SIGTERM. Runs go on regardless."
    )
