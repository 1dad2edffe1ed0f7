"""What a person writes on a chat channel becomes a run on their one thread, answered on that channel."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from runbus.broker import views
from runbus.broker.outbound import CHAT_THREAD, Chat
from runbus.broker.registry import agent_not_found
from runbus.broker.requests import Submission
from runbus.delivery.api import Desk
from runbus.delivery.outbox.metrics import INBOUND
from runbus.errors import RequestError
from runbus.lifecycle.keys import derive_id, token
from runbus.lifecycle.request import Caller, Identity
from runbus.protocol import JsonObject


@dataclass(frozen=True)
class Inbound:
    """One message from outside. Taking it in again changes nothing."""

    desk: Desk
    agent: str
    chat: Chat
    message_id: str

    @property
    def identity(self) -> Identity:
        return Identity(self.chat.owner, CHAT_THREAD, derive_id(self.message_id))

    async def say(self, text: str) -> None:
        if await self._is_new():
            await self._start({"messages": [{"role": "user", "content": text}]})

    async def answer(self, interrupt: str, payload: object) -> None:
        """`interrupt` is an id, or its token. Raises INVALID_RESUME unless it is open on this person's own thread."""
        if not await self._is_new():
            return
        questions: list[JsonObject] = []
        with suppress(RequestError):
            about = views.AboutThread(self.chat.owner, CHAT_THREAD)
            questions = (await self.desk.broker.asks.ask(views.READ_THREAD, about)).interrupts
        name = next((each["id"] for each in questions if interrupt in (each["id"], token(each["id"]))), None)
        if name is None:
            raise RequestError("That question is not open.", code="INVALID_RESUME")
        await self._start({"messages": [], "resume": [{"interruptId": name, "status": "resolved", "payload": payload}]})

    async def _is_new(self) -> bool:
        """Only saves work. What keeps two copies that race from both running is that they have one run id."""
        try:
            await self.desk.broker.lookups.run(self.identity)
        except RequestError:
            return True
        INBOUND.labels(self.chat.channel, "repeat").inc()
        return False

    async def _start(self, members: JsonObject) -> None:
        desk, chat, identity = self.desk, self.chat, self.identity
        if await desk.broker.registry.find(self.agent) is None:
            raise agent_not_found(self.agent)
        overrides = {"onBusy": "enqueue", "onDisconnect": "continue", "history": "append"}
        overrides_and_reply = {**overrides, "replyTo": {"channel": chat.channel, "to": chat.address}}
        ids = {"threadId": identity.thread_id, "runId": identity.run_id}
        body = msgspec.json.encode({**ids, **members, "runbus": overrides_and_reply})
        caller = Caller("channel", chat.owner, {"channel": chat.channel, "from": chat.address})
        async with desk.quotas.new_run(chat.owner, len(body)) as on_stored:
            submission = Submission.prepare(self.agent, body, caller, desk.settings)
            _, admission = await desk.broker.requests.submit(submission, on_stored=on_stored)
        admission.cancel()
        INBOUND.labels(chat.channel, "run").inc()
