"""Publishes a night's work with nothing but nats-py: python bulk_publisher.py AGENT BATCH COUNT

It can be stopped and started again. A run id is made from the item, and runbus runs an id once.
"""

import asyncio
import json
import os
import sys

import nats
from nats.errors import TimeoutError
from nats.js.errors import NoStreamResponseError, ServiceUnavailableError

IN_FLIGHT = 16


async def publish(stream, agent, run_id, text):
    request = json.dumps({"runId": run_id, "messages": [{"role": "user", "content": text}]}).encode()
    while True:
        try:
            return await stream.publish(f"runbus.run.{agent}", request)  # returns once the broker has stored it
        except ServiceUnavailableError as refusal:  # this agent's backlog is full
            print(f"{run_id} waits: {refusal.description}", file=sys.stderr)
        except (TimeoutError, NoStreamResponseError):  # it may have been stored, and a repeat does no harm
            print(f"{run_id} waits: no answer from the broker", file=sys.stderr)
        await asyncio.sleep(1)


async def main(agent, batch, count):
    servers = os.environ.get("RUNBUS_NATS_URL", "nats://127.0.0.1:4222").split(",")
    async with await nats.connect(servers) as connection:
        stream, items = connection.jetstream(), iter(range(count))

        async def work():
            for item in items:
                await publish(stream, agent, f"{batch}-{item}", f"Summarise ticket {item}.")

        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))
    print(f"Published {count} requests.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
