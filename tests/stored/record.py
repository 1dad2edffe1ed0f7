"""Makes one of every kind of stored record and writes them all to a fixture:  python -m tests.stored.record"""

import asyncio
import json
import tempfile
from pathlib import Path

from runbus.lifecycle.records import FORMAT
from tests.outbox.receiver import Receiver
from tests.outbox.sending import reaches, send
from tests.stack import Caller, Stack, bare, eventually, request_body

# A small max_payload, so that chunks appear in a small fixture.
OPTIONS = {"broker_config": "max_payload: 12KB", "lease": 2}
ANA = "ana@example.com"
LONG = "long " * 1000


def options(receiver):
    """A waiting message is kept for a century, so that the fixture's does not run out."""
    return OPTIONS | {"channels": json.dumps({"hook": receiver.channel()}), "send_for": 99 * 365 * 86400}


async def record(stack, receiver):
    async with Caller(stack.url, owner=ANA) as http, bare(stack.nats_url) as nats:
        runs = {
            "order": request_body(thread="chat", run="stepped"),
            "tokens": request_body(LONG, thread="long", run="large", props={"count": 1, "size": 9000}),
            "approve": request_body("refund", thread="asked", run="asks"),
            "script": request_body(thread="broken", run="fails", props={"fail": "No."}),
            "brief": request_body(thread="brief", run="expires"),
        }
        for agent, body in runs.items():
            await http.run(agent, body)
        for run in ("was-running", "was-waiting"):
            await http.start("hold", request_body(run, thread="busy", run=run))
        await eventually(lambda: nats.stored("RUNBUS_LOG", "runbus.log.*.busy.was-waiting"))
        await http.cancel(request_body(thread="chat", run="never"))
        await http.post(f"/owners/{ANA}/profile", json={"fields": {"name": "Ana"}})
        for status, answer in {"sent": 200, "dead": 400, "pending": 500}.items():
            receiver.rules[status] = lambda _, answer=answer: answer
            await reaches(http, await send(http, status, f"Was {status}.", idempotencyKey="k"), status, attempts=1)
        await asyncio.sleep(0.5)
        for service in stack.services:
            service.kill()
        for info in await nats.jetstream.streams_info():
            for each in await nats.stored(info.config.name):
                headers = {
                    name: value for name, value in (each.headers or {}).items() if name.startswith("Runbus-Sender")
                }
                data = (each.data or b"").decode()
                yield {
                    "stream": info.config.name,
                    "seq": each.seq,
                    "subject": each.subject,
                    "headers": headers,
                    "data": data,
                }


async def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        Receiver() as receiver,
        Stack(Path(directory), **options(receiver)).start() as stack,
    ):
        lines = [json.dumps(each) + "\n" async for each in record(stack, receiver)]
    Path(__file__).with_name(f"format-{FORMAT}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    asyncio.run(main())
