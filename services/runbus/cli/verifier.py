from runbus.cli.flags import with_settings
from runbus.runtime.service import run_service
from runbus.verifier.service import serve
from runbus.verifier.settings import VerifierSettings


@with_settings(VerifierSettings)
def verifier(*, settings: VerifierSettings) -> None:
    """Run the verifier service."""
    run_service("verifier", settings, lambda service: serve(service, settings))
