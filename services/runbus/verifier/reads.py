"""`<namespace>.read.<owner>.<thread>.<run>`: pages of a run's events, for callers with a plain NATS client."""

from typing import Annotated, Any

import msgspec

from runbus.broker.broker import Broker
from runbus.broker.wire import Message
from runbus.errors import RequestError, RunbusError
from runbus.lifecycle.keys import RunKey
from runbus.lifecycle.options import Limits
from runbus.lifecycle.request import decode
from runbus.lifecycle.status import Status

_FRAME_BYTES = 200


class _Cursor(msgspec.Struct):
    after: Annotated[int, msgspec.Meta(ge=-1)] | None = None


async def answer_read(broker: Broker, message: Message) -> None:
    try:
        key, after = RunKey.from_subject(message.subject), decode(message.data or b"{}", _Cursor, Limits()).after
        if not key.is_valid:
            raise RequestError("The subject's last three words must be the tokens of an owner, a thread and a run.")
        answer = await _page(broker, key, -1 if after is None else after)
    except RunbusError as error:
        answer = {"error": error.to_dict()}
    if message.reply:
        broker.connection.publish(message.reply, msgspec.json.encode(answer))


async def _page(broker: Broker, key: RunKey, after: int) -> dict[str, Any]:
    with broker.readers.open(key, after) as reader:
        page = await reader.read(wait=0)
    if page is None:
        return {"offset": after + 1, "status": reader.status, "events": []}
    room, count = broker.connection.max_body - _FRAME_BYTES, 0
    for event in page.events:
        if (room := room - len(event) - 1) < 0:
            break
        count += 1
    # An ending's status comes with the ending, so that a caller can stop at it.
    status = page.status if max(count, 1) == len(page.events) else Status.RUNNING
    answer = {"offset": page.offset, "status": status, "events": page.events[:count]}
    return answer if count else answer | {"oversized": {"count": 1}}
