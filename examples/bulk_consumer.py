"""Collects an agent's results in SQLite with nothing but nats-py: python bulk_consumer.py AGENT DATABASE COUNT

The consumer is durable, so it can be down for days and miss nothing. It exits once the table has COUNT rows.
"""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import closing

import nats
from nats.js.api import ConsumerConfig

TABLE = "CREATE TABLE IF NOT EXISTS results (owner, thread, run, status, event, PRIMARY KEY (owner, thread, run))"


def keep(database, result):
    """Returns 1 for a new result and 0 for a repeat, which has the same owner, thread and run."""
    if result.get("refused"):  # it never ran, so its id is still free and may yet have a result
        print(f"{result['runId']} was refused: {result['event']['message']}", file=sys.stderr)
        return 0
    row = result["owner"], result["threadId"], result["runId"], result["status"], json.dumps(result["event"])
    return database.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", row).rowcount


async def main(agent, database, count):
    database.execute(TABLE)
    [kept] = database.execute("SELECT count(*) FROM results").fetchone()
    servers = os.environ.get("RUNBUS_NATS_URL", "nats://127.0.0.1:4222").split(",")
    async with await nats.connect(servers) as connection:
        results = await connection.jetstream().pull_subscribe(
            f"runbus.results.{agent}.>", f"collect-{agent}", "RUNBUS_RESULTS", ConsumerConfig(ack_wait=10)
        )
        while kept < count:
            try:
                messages = await results.fetch(500, timeout=1)
            except TimeoutError:
                continue
            with database:
                kept += sum(keep(database, json.loads(message.data)) for message in messages)
            for message in messages:  # only after the commit, so that a crash repeats a result and never loses one
                await message.ack()
    print(f"Collected {kept} results.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with closing(sqlite3.connect(sys.argv[2], timeout=60)) as opened:
        asyncio.run(main(sys.argv[1], opened, int(sys.argv[3])))
