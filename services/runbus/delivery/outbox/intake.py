"""Moves what was published to `send.<channel>` into the outbox, in order, for as long as there is room."""

import asyncio

from msgspec.structs import replace

from runbus.broker.broker import Broker
from runbus.broker.jetstream import Stored, StoreFull
from runbus.broker.outbox import Entry
from runbus.delivery.outbox.metrics import count_given_up
from runbus.errors import DeliveryError, error_from_dict

_BATCH = 100
_CROWDED, _FULL = 0.7, 0.9  # the last tenth is for moving letters to the dead shelf
_SMALL_BACKLOG = 100


async def check_room(broker: Broker, channel: str, *, is_declared: bool = True) -> None:
    """Once the outbox is crowded, only the channels that keep up may add to it."""
    if (fullness := await broker.outbox.fullness()) < _CROWDED:
        return
    _, state = await broker.channels.read(channel)
    if fullness >= _FULL or state.waiting > _SMALL_BACKLOG or not is_declared:
        raise StoreFull(f"The outbox has no room for more messages to {channel}. Try again later.")


def undeclared(channel: str) -> DeliveryError:
    return DeliveryError(f"There is no channel named {channel[:128]!r} in the settings.", code="NO_SEND_HANDLER")


async def take_in(broker: Broker, channel: str, *, is_declared: bool = True) -> bool:
    """One batch. Returns whether there was any."""
    moved: list[tuple[int, Entry]] = []
    try:
        async for arrival in broker.outbox.arrivals(channel):
            if len(moved) % 10 == 0:
                await check_room(broker, channel, is_declared=is_declared)
            moved.append((arrival.seq, await _move(broker, arrival, is_declared)))
            if len(moved) == _BATCH:
                break
    except StoreFull:
        pass  # they wait where they are
    await asyncio.gather(*(broker.outbox.close_arrival(*each) for each in moved))
    return bool(moved)


async def _move(broker: Broker, arrival: Stored, is_declared: bool) -> Entry:
    letter = broker.outbox.letter_of(arrival)
    if not (is_declared or letter.error):
        letter = replace(letter, error=undeclared(letter.message.channel).to_dict())
    seq = await broker.outbox.put(letter)
    if letter.error:
        count_given_up(letter, error_from_dict(letter.error), is_declared=is_declared)
    return Entry(seq, letter)
