import json
import subprocess
import sys

import pytest

from runbus.broker.streams import STORES
from runbus.errors import ConfigError
from runbus.runtime.backoff import Backoff
from runbus.runtime.sealing import SealSettings
from runbus.verifier.settings import VerifierSettings


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    text = '\ufeff# mine\r\n\r\nLease = 7\r\ndisconnect-grace = 7\r\nreplicas = 3\r\nstore_bytes = "2 GiB"\r\n'
    (tmp_path / "runbus.toml").write_bytes(text.encode())
    monkeypatch.setenv("RUNBUS_LEASE", "8")
    monkeypatch.setenv("RUNBUS_DISCONNECT_GRACE", " 8\n")
    monkeypatch.setenv("RUNBUS_LOG_LEVEL", "DEBUG")
    settings = VerifierSettings.load({"lease": "9"})
    assert (settings.lease, settings.disconnect_grace, settings.replicas) == (9, 8, 3)
    assert (settings.store_bytes, settings.log_level) == (2 * 2**30, "debug")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lease", "soon"),
        ("lease", "nan"),
        ("lease", "1"),
        ("namespace", "a.b"),
        ("nats_url", "http://x"),
        ("ops_port", "70000"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"RUNBUS_{name.upper()}", value)
    with pytest.raises(ConfigError, match=f"RUNBUS_{name.upper()}"):
        VerifierSettings.load()


def test_backoff_doubles_up_to_its_cap_with_jitter():
    backoff = Backoff(first=1, cap=30)
    for attempt, most in ((1, 1), (2, 2), (5, 16), (6, 30), (10_000, 30)):
        delays = {backoff.delay(attempt) for _ in range(50)}
        assert len(delays) > 1 and most * 0.75 <= min(delays) and max(delays) <= most


def test_logs_hold_no_secret_and_no_control_character():
    program = """
import logging
from runbus.runtime import logs, secrets
logs.configure("test", style="json")
secrets.remember("my-own-password")
for number in range(2000):
    secrets.remember(f"a-users-key-{number}", passing=True)
try:
    raise ValueError("key sk-abcdefghijklmnop1234")
except ValueError:
    logs.log.exception("failed", url="nats://me:hunter2@broker", nested={"a": ["my-own-password"]}, id="a\\x1b[2Jb")
logging.getLogger("library").warning("Authorization: Bearer abcdefghijkl")
"""
    lines = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stderr.splitlines()
    ours, theirs = map(json.loads, lines)
    assert (ours["url"], ours["nested"], ours["id"]) == (
        "nats://[redacted]@broker",
        {"a": ["[redacted]"]},
        "a\ufffd[2Jb",
    )
    assert ours["exception"].endswith("ValueError: key [redacted]")
    assert (theirs["event"], theirs["level"]) == ("Authorization: Bearer [redacted]", "warning")


def test_a_sealed_key_opens_only_for_its_owner_and_survives_a_rotation():
    old, new = "o" * 32, "n" * 32
    sealed = SealSettings(secret_key=(old,)).seal("user-key", "ana")
    assert SealSettings(secret_key=(new, old)).unseal(sealed, "ana") == "user-key"
    for keys, owner in (((old,), "bob"), ((new,), "ana")):
        with pytest.raises(ConfigError):
            SealSettings(secret_key=keys).unseal(sealed, owner)


def test_the_stores_caps_fit_in_store_bytes():
    assert 0.9 < sum(store.share for store in STORES) <= 1.0000001
