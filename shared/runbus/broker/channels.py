"""One record for each channel, and one for all undeclared: which replica has it, and how its destination is doing."""

import time

import msgspec

from runbus.broker import formats
from runbus.broker.jetstream import JetStream, Stored
from runbus.broker.outbound import Chat
from runbus.broker.streams import CHANNELS, CONTACTS
from runbus.lifecycle.keys import token
from runbus.lifecycle.records import FORMAT
from runbus.protocol import JsonObject


class ChannelState(msgspec.Struct, frozen=True, omit_defaults=True):
    v: int
    holder: str = ""
    waiting: int = 0
    paused_until: float = 0
    pauses: int = 0
    """How many in a row."""
    error: JsonObject | None = None
    """Why it is paused."""


class _Contact(msgspec.Struct, frozen=True):
    v: int
    heard_at: float


_states, _contacts = msgspec.json.Decoder(ChannelState), msgspec.json.Decoder(_Contact)


class ChannelRecords:
    def __init__(self, jetstream: JetStream, namespace: str) -> None:
        self._jetstream, self._namespace = jetstream, namespace
        self._channels, self._contacts = CHANNELS.stream(namespace), CONTACTS.stream(namespace)

    async def read(self, channel: str) -> tuple[int, ChannelState]:
        stored = await self._last(channel)
        return (stored.seq, formats.read(_states, stored.data)) if stored else (0, ChannelState(FORMAT))

    async def write(self, channel: str, state: ChannelState, after: int) -> int:
        """Raises `Conflict` unless `after` is still the record's sequence."""
        return await self._jetstream.append(self._channels, self._subject(channel), msgspec.json.encode(state), after)

    async def all(self) -> dict[str, ChannelState]:
        found = self._jetstream.walk(self._channels, CHANNELS.filter(self._namespace))
        return {each.subject.rpartition(".")[2]: formats.read(_states, each.data) async for each in found}

    async def was_held_within(self, channel: str, seconds: float) -> bool:
        stored = await self._last(channel)
        return stored is not None and time.time() - stored.time.timestamp() < seconds

    async def heard_at(self, chat: Chat) -> float:
        """When this person last wrote, or 0."""
        stored = await self._jetstream.last(self._contacts, self._contact(chat))
        return formats.read(_contacts, stored.data).heard_at if stored else 0

    async def hear(self, chat: Chat, at: float) -> None:
        if at > await self.heard_at(chat):
            await self._jetstream.store(self._contact(chat), msgspec.json.encode(_Contact(FORMAT, at)))

    async def _last(self, channel: str) -> Stored | None:
        return await self._jetstream.last(self._channels, self._subject(channel))

    def _subject(self, channel: str) -> str:
        return f"{self._namespace}.channel.{token(channel)}"

    def _contact(self, chat: Chat) -> str:
        return f"{self._namespace}.contact.{token(chat.owner)}"
