"""Callers who submit, read, drop their connections and cancel, and who never give up on an answer."""

import asyncio
import json
import random
from dataclasses import dataclass, field

import httpx2
from nats.errors import Error as NatsError

from tests.stack import Stream, path_of, request_body

ENDINGS = ("RUN_FINISHED", "RUN_ERROR")


@dataclass
class Seen:
    agent: str
    body: dict
    accepted: bool = False
    cancelled: bool = False
    readings: list = field(default_factory=list)
    """For each reader, the (offset, event) pairs that it got."""


class Traffic:
    def __init__(self, callers, nats, seed):
        self._callers, self._nats, self._seed = callers, nats, seed
        self.runs = []

    async def drive(self, count, workers, is_done):
        async def work():
            while len(self.runs) < count or not is_done():
                number = len(self.runs)
                try:
                    async with asyncio.timeout(300):
                        await self._one(number)
                except TimeoutError:
                    raise AssertionError(f"The run r{number} never ended.") from None

        await asyncio.gather(*(work() for _ in range(workers)))

    async def _one(self, number):
        chance = random.Random(f"{self._seed}/{number}")
        options = {
            "onBusy": chance.choice(["enqueue"] * 8 + ["reject", "supersede"]),
            "history": "append",
            "onDisconnect": "continue",
        }
        props = {"fail": chance.random() < 0.15, "large": chance.random() < 0.01}
        text = "q" * 600_000 if chance.random() < 0.005 else "q"
        thread = f"t{number // 4}" if chance.random() < 0.5 else f"own{number}"
        body = request_body(text, thread=thread, run=f"r{number}", props=props, runbus=options)
        self.runs.append(
            run := Seen(chance.choices(["plain", "stepped", "limited", "assistant"], [8, 8, 1, 3])[0], body)
        )
        run.accepted = await self._submit(run, chance)
        if run.accepted:
            run.cancelled = chance.random() < 0.1
            readers = [self._read(run, random.Random(chance.random())) for _ in range(2)]
            await asyncio.gather(*readers, *([self._cancel(run, chance)] if run.cancelled else []))

    async def _submit(self, run, chance):
        """Repeats the request until a verifier has answered it. Repeats must be harmless."""
        while True:
            try:
                if chance.random() < 0.3 and len(run.body["messages"][0]["content"]) == 1:
                    answer = await self._nats.submit(run.agent, run.body)
                else:
                    answer = (
                        await chance.choice(self._callers).post(f"/agents/{run.agent}/runs", json=run.body)
                    ).json()
            except (httpx2.TransportError, NatsError, TimeoutError):
                answer = {"error": {"code": "UNAVAILABLE"}}
            code = answer.get("error", {}).get("code")
            if code != "UNAVAILABLE":
                assert code in (None, "THREAD_BUSY"), answer
                return code is None
            await asyncio.sleep(0.3)

    async def _read(self, run, chance):
        run.readings.append(got := [])
        while not got or got[-1][1]["type"] not in ENDINGS:
            headers = {"last-event-id": str(got[-1][0])} if got else {}
            try:
                async with chance.choice(self._callers).stream(
                    "GET", path_of(run.body, "/events"), headers=headers
                ) as response:
                    if response.status_code != 200:
                        code = json.loads(await response.aread())["error"]["code"]
                        if code == "NOT_FOUND" and not got:
                            return  # stored but refused later; the checker wants to see that refusal
                        assert code == "UNAVAILABLE", code
                        continue
                    stream = Stream(response)
                    while chance.random() > 0.03 and (event := await stream.next()):
                        if stream.ids[-1] is None:
                            break
                        got.append((stream.ids[-1], event))
            except httpx2.TransportError:
                await asyncio.sleep(0.2)

    async def _cancel(self, run, chance):
        await asyncio.sleep(chance.uniform(0, 0.4))
        while True:
            try:
                if (await chance.choice(self._callers).post(path_of(run.body, "/cancel"))).status_code == 202:
                    return
            except httpx2.TransportError:
                await asyncio.sleep(0.2)
