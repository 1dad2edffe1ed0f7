"""What Meta says of a message after taking it. Reports come in any order, and more than once."""

import time

import msgspec
from msgspec.structs import replace

from runbus.broker.connection import Unavailable
from runbus.broker.outbound import Letter, Receipt
from runbus.delivery.api import Desk
from runbus.delivery.channels.channel import failed, rejected
from runbus.delivery.channels.whatsapp.errors import MetaError
from runbus.delivery.outbox.metrics import count_given_up


class StatusReport(msgspec.Struct, frozen=True):
    status: str
    biz_opaque_callback_data: str = ""
    errors: list[MetaError] = []


async def note_status(desk: Desk, channel: str, report: StatusReport) -> None:
    message_id, _, of_round = report.biz_opaque_callback_data.partition(".")
    receipt = await desk.broker.outbox.receipt(message_id) if message_id else None
    if receipt is None or (receipt.channel, str(receipt.round)) != (channel, of_round):
        return
    if receipt.status == "pending" and report.status == "failed":
        raise Unavailable("This message is still being sent. Try again.")
    if (letter := receipt.letter) is None or receipt.status not in ("sent", "delivered"):
        return
    receipt = replace(receipt, updated_at=time.time())
    if report.status == "failed":
        await _take_back(desk, letter, replace(receipt, letter=None), report.errors)
    elif report.status in ("delivered", "read"):
        await desk.broker.outbox.note(letter.message.whose, replace(receipt, status=report.status))


async def _take_back(desk: Desk, letter: Letter, receipt: Receipt, errors: list[MetaError]) -> None:
    """Into the queue again, with what is left of its time, or onto the dead shelf."""
    outbox, owner = desk.broker.outbox, letter.message.whose
    reason = " ".join(map(str, errors)) or "WhatsApp could not deliver it."
    if errors and all(each.is_passing for each in errors):
        # The receipt is left to the sender, who skips a second copy if this is reported twice.
        due_at = desk.settings.schedule.next_try(letter.round + 1, failed(reason), receipt.updated_at)
        await outbox.put(replace(letter, round=letter.round + 1, not_before=due_at))
    else:
        error = rejected(reason)
        await outbox.put(replace(letter, error=error.to_dict()))
        await outbox.note(owner, replace(receipt, status="dead", error=error.to_dict()))
        count_given_up(letter, error)
