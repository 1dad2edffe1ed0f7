from dataclasses import dataclass

from runbus.broker.settings import StoreSettings
from runbus.runtime.service import ServiceSettings
from runbus.runtime.settings import Seconds, SecondsOrZero, invalid, setting


@dataclass(frozen=True, kw_only=True)
class VerifierSettings(StoreSettings, ServiceSettings):
    lease: Seconds = setting(5.0, "Seconds of silence after which a host, or another verifier, counts as lost.")
    disconnect_grace: SecondsOrZero = setting(10.0, "Seconds that a run's last reader has to come back.")

    def validate(self) -> None:
        super().validate()
        if self.lease < 2:
            raise invalid("lease", "must be at least 2 seconds, since hosts send one heartbeat a second.")
