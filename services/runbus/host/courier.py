"""Carries each attempt's output to a verifier: one batch in flight for each, sent again until it is answered.

An idle host sends at once. A busy one lets each run's tokens gather for a moment, which costs readers a few
milliseconds and saves an append, a republish and a socket write for every token that joins another.
"""

import asyncio
import time
from dataclasses import dataclass, field

import msgspec

from runbus.agents import Run
from runbus.agents.outlet import Outlet
from runbus.broker.broker import Broker
from runbus.broker.link import ANY_VERIFIER, Claim, Link, Offer, Output
from runbus.host import metrics
from runbus.lifecycle.keys import RunKey
from runbus.runtime.metrics import RETRIES
from runbus.runtime.tasks import Tasks

TICK = 0.25
_RESEND_AFTER = 0.75
_CHECK_AFTER = 5.0  # a silent run asks whether it still holds, in case its Stop was lost
_LINGER_PER_RUN, _LONGEST_LINGER = 0.00012, 0.06
_FEW_RUNS = 4
_encode = msgspec.json.Encoder().encode


@dataclass(eq=False, slots=True)
class Attempt:
    key: RunKey
    claim: str
    agent: str
    verifier: str
    outlet: Outlet = field(init=False)
    task: asyncio.Task[None] | None = None
    run: Run | None = None
    number: int = 0
    in_flight: Claim | Output | None = None
    is_last: bool = False
    sent_at: float = 0
    due_at: float = 0
    """When its next batch leaves; 0 while none is planned."""


class Courier:
    def __init__(self, broker: Broker, link: Link) -> None:
        self._broker, self._link = broker, link
        self._loop = asyncio.get_running_loop()
        self._uploads = Tasks()
        self._heard: dict[str, float] = {}
        self._slots: dict[int, list[Attempt]] = {}
        self.attempts: dict[str, Attempt] = {}
        RETRIES.labels(metrics.SERVICE, "resend")

    def heard(self, verifier: str) -> None:
        self._heard[verifier] = time.monotonic()

    def claim(self, offer: Offer, verifier: str) -> None:
        attempt = self.attempts[offer.claim] = Attempt(offer.key, offer.claim, offer.agent, verifier)
        attempt.outlet = Outlet(lambda urgent: self._plan(attempt, urgent))
        self._send(attempt, Claim(offer.key, offer.claim))

    def on_start(self, attempt: Attempt, verifier: str) -> None:
        attempt.verifier, attempt.in_flight = verifier, None
        if attempt.outlet.has_output:
            self._plan(attempt, True)

    def on_taken(self, attempt: Attempt, verifier: str, number: int) -> None:
        if not isinstance(attempt.in_flight, Output) or attempt.in_flight.number > number:
            return
        attempt.verifier, attempt.in_flight = verifier, None
        attempt.outlet.taken()
        if attempt.is_last:
            self.forget(attempt)
        elif attempt.outlet.has_output:
            self._plan(attempt, attempt.outlet.is_urgent)

    def forget(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt.claim, None)
        attempt.outlet.detach()

    async def repeat_unanswered(self) -> None:
        now = time.monotonic()
        self._heard = {name: at for name, at in self._heard.items() if now - at < _RESEND_AFTER}
        for attempt in self.attempts.values():
            if attempt.in_flight and now - attempt.sent_at > _RESEND_AFTER:
                if attempt.verifier not in self._heard:
                    attempt.verifier = ANY_VERIFIER
                RETRIES.labels(metrics.SERVICE, "resend").inc()
                self._send(attempt, attempt.in_flight)
            elif not attempt.in_flight and now - attempt.sent_at > _CHECK_AFTER:
                attempt.sent_at = now
                self._link.send(attempt.verifier, Output(attempt.key, attempt.claim, 0))

    def _plan(self, attempt: Attempt, urgent: bool) -> None:
        if attempt.in_flight or (attempt.due_at and not urgent):
            return
        now, runs = time.monotonic(), len(self.attempts)
        if urgent or runs <= _FEW_RUNS:
            attempt.due_at, slot, delay = now, 0, 0.0
        else:
            linger = min(runs * _LINGER_PER_RUN, _LONGEST_LINGER)
            attempt.due_at = max(now + 0.001, attempt.sent_at + linger if attempt.number else 0)
            # Runs that fall due together leave in one message.
            step = max(linger / 10, 0.001)
            slot = int((attempt.due_at // step + 1) * step * 1000)
            delay = slot / 1000 - now
        if slot not in self._slots:
            self._slots[slot] = []
            self._loop.call_later(delay, self._dispatch, slot) if delay > 0 else self._loop.call_soon(
                self._dispatch, slot
            )
        self._slots[slot].append(attempt)

    def _dispatch(self, slot: int) -> None:
        for attempt in self._slots.pop(slot):
            attempt.due_at = 0
            if attempt.in_flight or not attempt.outlet.has_output:
                continue
            batch = attempt.outlet.take()
            attempt.number += 1
            attempt.is_last = batch.ending is not None
            content = _encode(batch)
            if len(content) <= self._link.max_content:
                self._send(attempt, Output(attempt.key, attempt.claim, attempt.number, msgspec.Raw(content)))
            else:
                attempt.in_flight, attempt.sent_at = Output(attempt.key, attempt.claim, attempt.number), float("inf")
                self._uploads.start(self._upload(attempt, content))

    async def _upload(self, attempt: Attempt, content: bytes) -> None:
        chunks = await self._broker.payloads.put(attempt.key.path, content)
        if attempt.claim in self.attempts:
            self._send(attempt, Output(attempt.key, attempt.claim, attempt.number, chunks=chunks))
        else:
            await self._broker.payloads.drop(chunks)

    def _send(self, attempt: Attempt, item: Claim | Output) -> None:
        attempt.in_flight, attempt.sent_at = item, time.monotonic()
        self._link.send(attempt.verifier, item, len(item.content) if isinstance(item, Output) else 0)
