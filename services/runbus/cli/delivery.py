from runbus.cli.flags import with_settings
from runbus.delivery.service import serve
from runbus.delivery.settings import DeliverySettings
from runbus.runtime.service import run_service


@with_settings(DeliverySettings)
def delivery(*, settings: DeliverySettings) -> None:
    """Run the delivery service."""
    run_service("delivery", settings, lambda service: serve(service, settings))
