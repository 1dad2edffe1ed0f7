"""`runbus token`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jwt
import msgspec
from cyclopts import Parameter

from runbus.cli import terminal
from runbus.cli.flags import Json, with_settings
from runbus.cli.times import seconds_in
from runbus.delivery.access.settings import AccessSettings
from runbus.lifecycle.keys import is_user_name
from runbus.runtime.sealing import check_strength
from runbus.runtime.settings import Settings, invalid, setting

_DECLARED = AccessSettings.__dataclass_fields__


@dataclass(frozen=True, kw_only=True)
class SigningSettings(Settings):
    """Those of delivery's settings that a token must agree with."""

    jwt_secret: tuple[str, ...] = setting(**_DECLARED["jwt_secret"].metadata)
    jwt_issuer: str = setting(**_DECLARED["jwt_issuer"].metadata)
    jwt_audience: str = setting(**_DECLARED["jwt_audience"].metadata)

    def validate(self) -> None:
        if not self.jwt_secret:
            raise invalid("jwt_secret", "is needed to sign a token. Use the one that delivery has.")
        check_strength("jwt_secret", self.jwt_secret)


@with_settings(SigningSettings)
def token(
    owner: str,
    /,
    *,
    expires: Annotated[str, Parameter(help="How long it is valid, such as 15m, 12h or 7d.")] = "1h",
    claim: Annotated[Sequence[str], Parameter(help="NAME=VALUE, where VALUE is JSON or text. Repeatable.")] = (),
    json: Json = False,
    settings: SigningSettings,
) -> None:
    """Print a token for the end user OWNER, signed with the first jwt_secret."""
    if not is_user_name(owner):
        raise terminal.UsageError("OWNER must be 1 to 512 characters, and not `default`, `guest:…` or `channel:…`.")
    if not (seconds := seconds_in(expires)):
        raise terminal.UsageError(f"--expires needs a duration such as 15m, 12h or 7d, not {expires!r}.")
    now, given = int(time.time()), {"iss": settings.jwt_issuer, "aud": settings.jwt_audience}
    standard = {name: value for name, value in given.items() if value} | {"iat": now, "exp": now + round(seconds)}
    claims = dict(map(_parse_claim, claim)) | standard | {"sub": owner}
    try:
        signed = jwt.encode(claims, settings.jwt_secret[0], "HS256")
    except (TypeError, jwt.PyJWTError) as error:
        raise terminal.UsageError(f"The token cannot be signed: {error}") from None
    terminal.show_json({"token": signed, "claims": claims}) if json else terminal.show(signed)


def _parse_claim(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise terminal.UsageError(f"--claim needs NAME=VALUE, not {text!r}.")
    try:
        return name, msgspec.json.decode(value)
    except ValueError:
        return name, value
