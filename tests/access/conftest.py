import pytest

from tests.access.credentials import SETTINGS
from tests.stack import Stack


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    limits = {"user_runs_per_minute": 12, "max_user_runs": 3, "max_user_readers": 8, "body_timeout": 3}
    sizes = {
        "max_event_bytes": "1MiB",
        "max_run_bytes": "4MiB",
        "user_bytes_per_day": "4MiB",
        "trusted_proxies": "127.0.0.1",
    }
    with Stack(tmp_path_factory.mktemp("stack"), **SETTINGS, **limits, **sizes).start(deliveries=2) as stack:
        yield stack
