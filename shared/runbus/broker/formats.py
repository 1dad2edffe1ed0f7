"""Reading what was stored."""

from typing import Protocol, TypeVar

import msgspec

from runbus.errors import ConfigError
from runbus.lifecycle.records import FORMAT


class Versioned(Protocol):
    @property
    def v(self) -> int: ...


T = TypeVar("T", bound=Versioned)


def read(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    """Refuse a later format rather than misread it and write the damage back."""
    record = decoder.decode(data)
    if record.v > FORMAT:
        raise ConfigError(f"The broker holds data in format {record.v}; this runbus reads up to {FORMAT}. Upgrade it.")
    return record
