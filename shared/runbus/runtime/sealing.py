"""Seals a user's model key for its way from delivery to a host. The broker only ever stores it sealed."""

import base64
import hashlib
import os
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from runbus.errors import ConfigError
from runbus.runtime import secrets
from runbus.runtime.settings import Settings, invalid, setting

_NONCE_BYTES = 12


def check_strength(name: str, values: tuple[str, ...], shortest: int = 32) -> None:
    for value in values:
        if len(value) < shortest:
            raise invalid(name, f"needs at least {shortest} random characters, such as `openssl rand -hex 32` gives.")


@dataclass(frozen=True, kw_only=True)
class SealSettings(Settings):
    secret_key: tuple[str, ...] = setting(
        (), "Signs guests' identities and seals users' model keys. To rotate, list the new one first.", secret=True
    )

    def validate(self) -> None:
        super().validate()
        check_strength("secret_key", self.secret_key)

    def seal(self, key: str, owner: str) -> str:
        if not self.secret_key:
            raise ConfigError("This service cannot take a model key of yours: its secret_key is not set.")
        nonce = os.urandom(_NONCE_BYTES)
        return base64.b64encode(
            nonce + _cipher(self.secret_key[0]).encrypt(nonce, key.encode(), owner.encode())
        ).decode()

    def unseal(self, sealed: str, owner: str) -> str:
        data = base64.b64decode(sealed)
        for secret in self.secret_key:
            try:
                key = _cipher(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], owner.encode()).decode()
            except InvalidTag:
                continue
            secrets.remember(key, passing=True)
            return key
        raise ConfigError("The model key cannot be opened: the host's secret_key is not delivery's.")


def _cipher(secret: str) -> AESGCM:
    return AESGCM(hashlib.sha256(b"runbus model key\0" + secret.encode()).digest())
