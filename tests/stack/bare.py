"""Speaks to the broker with plain nats-py, as a backend in any language would."""

import asyncio
import json
from contextlib import asynccontextmanager

import nats
from nats.js.errors import NotFoundError

ENDED = ("finished", "interrupted", "cancelled", "failed")


class Bare:
    def __init__(self, connection):
        self.nats, self.jetstream = connection, connection.jetstream()

    async def submit(self, agent, body, headers=None):
        """Publish a request and return what comes on `Runbus-Reply`."""
        inbox = self.nats.new_inbox()
        replies = await self.nats.subscribe(inbox)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            await self.jetstream.publish(f"runbus.run.{agent}", data, headers={"Runbus-Reply": inbox} | (headers or {}))
            return json.loads((await replies.next_msg(20)).data)
        finally:
            await replies.unsubscribe()

    async def control(self, body, kind="cancel", owner="default"):
        subject = f"runbus.control.{owner}.{body['threadId']}.{body['runId']}"
        await self.jetstream.publish(subject, json.dumps({"type": kind}).encode())

    async def read(self, body, after=-1, owner="default"):
        subject = f"runbus.read.{owner}.{body['threadId']}.{body['runId']}"
        return json.loads((await self.nats.request(subject, json.dumps({"after": after}).encode(), 30)).data)

    async def events(self, body, owner="default"):
        """All of a run's events, page by page, waiting for its end."""
        events = []
        async with asyncio.timeout(60):
            while True:
                page = await self.read(body, len(events) - 1, owner)
                events += page.get("events", [])
                if page.get("status") in ENDED:
                    return events
                await asyncio.sleep(0 if page.get("events") else 0.02)

    async def stored(self, stream, subject=">"):
        seq, found = 1, []
        while True:
            query = json.dumps({"seq": seq, "next_by_subj": subject}).encode()
            answer = json.loads((await self.nats.request(f"$JS.API.STREAM.MSG.GET.{stream}", query, 10)).data)
            if "error" in answer:
                assert answer["error"]["code"] == 404, answer
                return found
            seq = answer["message"]["seq"] + 1
            try:
                found.append(await self.jetstream.get_msg(stream, seq - 1))
            except NotFoundError:
                continue

    async def results(self, body, subject="runbus.results.>"):
        """The (subject, entry) pairs about one run."""
        entries = [(each.subject, json.loads(each.data)) for each in await self.stored("RUNBUS_RESULTS", subject)]
        return [(subject, entry) for subject, entry in entries if entry["runId"] == body["runId"]]

    async def count(self, stream):
        return (await self.jetstream.stream_info(stream)).state.messages

    async def streams_with(self, marker):
        """The streams in which `marker` stands in any subject, header or body."""
        names = [info.config.name for info in await self.jetstream.streams_info()]
        return {
            name
            for name in names
            for each in await self.stored(name)
            if marker in f"{each.subject}{each.headers}" or marker.encode() in (each.data or b"")
        }


async def _ignore(error):
    """Tests take brokers away on purpose."""


@asynccontextmanager
async def bare(url):
    connection = await nats.connect(url, max_reconnect_attempts=-1, reconnect_time_wait=0.2, error_cb=_ignore)
    try:
        yield Bare(connection)
    finally:
        await connection.close()
