"""The one list of all settings classes. It decides which keys `runbus.toml` may have."""

from dataclasses import fields
from difflib import get_close_matches
from pkgutil import resolve_name

from runbus.errors import ConfigError
from runbus.runtime.settings import Settings, read_file

# By name, because a command should not pay for importing those that it does not use.
SETTINGS_CLASSES = {
    "client": "runbus.cli.connecting:ClientSettings",
    "verifier": "runbus.verifier.settings:VerifierSettings",
    "host": "runbus.host.settings:HostSettings",
    "delivery": "runbus.delivery.settings:DeliverySettings",
    "models": "runbus.models.settings:ModelSettings",
}


def settings_classes() -> dict[str, type[Settings]]:
    return {user: resolve_name(name) for user, name in SETTINGS_CLASSES.items()}


def nearest(name: str, known: set[str]) -> str:
    return get_close_matches(name.removeprefix("runbus_"), known, 1, cutoff=0)[0]


def check_file() -> None:
    """One file serves every command, so a key is wrong only if no class declares it."""
    file, known = read_file(), set[str]()
    for name in SETTINGS_CLASSES.values():
        if known >= file.keys():
            return
        known |= {declared.name for declared in fields(resolve_name(name))}
    for key, value in file.items():
        if key not in known:
            advice = f"The nearest is `{nearest(key, known)}`."
            if isinstance(value, dict) and known & value.keys():
                advice = "Settings go at the top of the file, in no table."
            raise ConfigError(f"The settings file has the unknown key `{key}`. {advice}", details={"setting": key})
