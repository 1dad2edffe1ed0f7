"""A run's `replyTo`: its answer, question or failure becomes an outbound message."""

import msgspec

from runbus.broker.jetstream import JetStream
from runbus.lifecycle.endings import error_of, interrupts_of
from runbus.lifecycle.request import RunRequest
from runbus.protocol import JsonObject


async def send_reply(
    jetstream: JetStream, namespace: str, request: RunRequest, request_id: str, ending: JsonObject, said: str
) -> None:
    """Store the message. `request_id` is the same if the run is settled twice, and `said` is the run's own text."""
    reply_to, identity = request.overrides.reply_to, request.identity
    error, questions = error_of(ending), interrupts_of(ending)
    if reply_to is None or (error and error.kind == "abort"):
        return
    asked = [question.get("message") or question["reason"] for question in questions]
    message = {
        "channel": reply_to.channel,
        "to": reply_to.to,
        "text": error.message if error else "\n\n".join(filter(None, [said, *asked])),
        "owner": identity.owner,
        "idempotencyKey": f"reply-{request_id}",
    }
    await jetstream.store(f"{namespace}.send.{reply_to.channel}", msgspec.json.encode(message))
