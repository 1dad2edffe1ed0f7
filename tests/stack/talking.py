"""Speaks to delivery with nothing of runbus's own, as any HTTP client would."""

import json
import uuid
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx2


def request_body(text="hi", *, thread=None, run=None, props=None, **members):
    message = {"id": uuid.uuid4().hex, "role": "user", "content": text}
    ids = {"threadId": thread or uuid.uuid4().hex, "runId": run or uuid.uuid4().hex}
    return ids | {"messages": [message], "forwardedProps": props or {}} | members


def path_of(body, tail=""):
    thread, run = (quote(body[name], safe="").replace(".", "%2E") for name in ("threadId", "runId"))
    return f"/threads/{thread}/runs/{run}{tail}"


class Stream:
    """An open event stream. `events` and `ids` grow as it is read."""

    def __init__(self, response):
        self.response, self.events, self.ids, self.comments = response, [], [], 0
        self._chunks, self._buffer = response.aiter_bytes(), bytearray()

    async def next(self):
        searched = 0
        while True:
            while (end := self._buffer.find(b"\n\n", searched)) < 0:
                searched = max(len(self._buffer) - 1, 0)
                if (chunk := await anext(self._chunks, None)) is None:
                    return None
                self._buffer += chunk
            fields = dict(line.split(b": ", 1) for line in bytes(self._buffer[:end]).split(b"\n"))
            del self._buffer[: end + 2]
            searched = 0
            if b"data" in fields:
                self.events.append(json.loads(fields[b"data"]))
                self.ids.append(int(fields[b"id"]) if b"id" in fields else None)
                return self.events[-1]
            self.comments += 1

    async def until(self, kind, count=1):
        while sum(event["type"] == kind for event in self.events) < count:
            assert await self.next(), f"The stream ended before {kind}: {self.events[-3:]}"
        return self.events[-1]

    async def rest(self):
        while await self.next():
            pass
        return self.events


class Caller(httpx2.AsyncClient):
    def __init__(self, url, token=None, owner=None, **options):
        headers = ({"authorization": f"Bearer {token}"} if token else {}) | (
            {"runbus-owner": owner.encode()} if owner else {}
        )
        limits = httpx2.Limits(max_connections=None)
        super().__init__(
            base_url=f"{url}/api/v1",
            headers=headers,
            timeout=60,
            limits=limits,
            verify=False,
            trust_env=False,
            **options,
        )

    @asynccontextmanager
    async def _open(self, method, path, **options):
        async with self.stream(method, path, **options) as response:
            assert response.status_code == 200, await response.aread()
            yield Stream(response)

    def open(self, agent, body, **options):
        return self._open("POST", f"/agents/{agent}", json=body, **options)

    def follow(self, body, after=None):
        return self._open(
            "GET", path_of(body, "/events"), headers={} if after is None else {"last-event-id": str(after)}
        )

    async def run(self, agent, body=None, **options):
        async with self.open(agent, body or request_body(), **options) as stream:
            return await stream.rest()

    async def start(self, agent, body):
        response = await self.post(f"/agents/{agent}/runs", json=body)
        assert response.status_code == 202, response.text
        return response.json()

    async def events(self, body, after=None):
        async with self.follow(body, after) as stream:
            return await stream.rest()

    async def status(self, body):
        return (await self.get(path_of(body))).json()

    async def cancel(self, body):
        assert (await self.post(path_of(body, "/cancel"))).status_code == 202

    async def thread(self, body):
        return (await self.get(path_of(body).partition("/runs/")[0])).json()


def text_of(events):
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")


def types_of(events):
    return [event["type"] for event in events]


def code_of(response):
    return response.status_code, response.json()["error"]["code"]
