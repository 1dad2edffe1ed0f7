"""A POST to the operator's URL, signed as Standard Webhooks says."""

from datetime import UTC, datetime

import msgspec

from runbus.broker.outbound import Letter
from runbus.delivery.channels.http import HttpChannel
from runbus.delivery.channels.settings import WebhookConfig


class WebhookChannel(HttpChannel):
    def __init__(self, config: WebhookConfig) -> None:
        super().__init__(config.url)
        self._signers = config.signers()

    async def send(self, letter: Letter, part: int) -> bool:
        body, now = msgspec.json.encode(letter.payload()), datetime.now(UTC).replace(microsecond=0)
        headers = {
            "webhook-id": letter.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(letter.id, now, body.decode()) for signer in self._signers),
        }
        if not (answer := await self.post(body, headers)).is_success:
            raise answer.error()
        return False
