"""An owner's profile over HTTP, for backends."""

import msgspec

from runbus.broker.asks import Question
from runbus.broker.profiles import CHANGE_PROFILE, MOST_BYTES, READ_PROFILE, Profile, ProfileChange
from runbus.delivery.api import Call, Operation
from runbus.lifecycle.request import decode
from runbus.protocol import JsonObject


class ProfileEdit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    agent: str | None = None
    fields: JsonObject = {}
    state: str | None = None
    flows: dict[str, list[str]] = {}


async def read_profile(call: Call) -> Profile:
    """An owner's profile fields and, for each agent, their lifecycle state and completed goals."""
    return await call.desk.broker.asks.ask(READ_PROFILE, Question(call.path("owner")))


async def change_profile(call: Call) -> Profile:
    """Set an owner's state, a flow's completed goals, or profile fields. What is left out stays as it is."""
    edit = decode(await call.body(2 * MOST_BYTES), ProfileEdit, call.desk.settings)
    change = ProfileChange(call.path("owner"), **msgspec.structs.asdict(edit))
    return await call.desk.broker.asks.ask(CHANGE_PROFILE, change)


OPERATIONS = [
    Operation("GET", "/owners/{owner}/profile", read_profile, Profile, access="backend"),
    Operation("POST", "/owners/{owner}/profile", change_profile, Profile, access="backend", accepts=ProfileEdit),
]
