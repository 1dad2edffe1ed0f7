"""Start a run and follow it with nats-py alone:  python plain_nats.py AGENT TEXT [NATS_URL]"""

import asyncio
import json
import os
import sys
import uuid

import nats


async def main(agent: str, text: str, url: str = os.environ.get("RUNBUS_NATS_URL", "nats://127.0.0.1:4222")) -> None:
    connection = await nats.connect(url.split(","))
    thread, run, inbox = uuid.uuid4().hex, uuid.uuid4().hex, connection.new_inbox()
    live = await connection.subscribe(f"runbus.events.default.{thread}.{run}")
    replies = await connection.subscribe(inbox)

    request = {"threadId": thread, "runId": run, "messages": [{"role": "user", "content": text}]}
    await connection.jetstream().publish(
        f"runbus.run.{agent}", json.dumps(request).encode(), headers={"Runbus-Reply": inbox}
    )
    if error := json.loads((await replies.next_msg(timeout=30)).data).get("error"):
        sys.exit(f"{error['code']}: {error['message']}")

    seen, status = 0, "queued"
    while status in ("queued", "running"):
        try:
            page = json.loads((await live.next_msg(timeout=2)).data)
        except TimeoutError:
            page = None
        if page is None or page["offset"] > seen:  # live records can be lost; the log has them all
            cursor = json.dumps({"after": seen - 1}).encode()
            page = json.loads(
                (await connection.request(f"runbus.read.default.{thread}.{run}", cursor, timeout=30)).data
            )
        if "oversized" in page:
            sys.exit("An event is larger than the broker's max_payload. Read this run over HTTP.")
        for event in page["events"][seen - page["offset"] :]:
            print(json.dumps(event))
            seen += 1
        status = page["status"]
    await connection.close()


if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
asyncio.run(main(*sys.argv[1:]))
