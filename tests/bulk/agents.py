"""A limited agent for the night's work, which notes when each run begins and ends, and a chat beside it."""

import asyncio
import os
import time
from pathlib import Path

from runbus.agents import App, Run

LIMIT = 32
app = App()


def note(run, word):
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(f"{time.monotonic()} {word} {os.getpid()} {run.run_id}\n")


@app.agent("nightly", concurrency=LIMIT, resumable=True, keep_threads=60)
async def nightly(run: Run):
    note(run, "begin")
    try:
        await asyncio.sleep(0.01)
        await run.say("Done.")
        return run.text
    finally:
        note(run, "end")


@app.agent("chat")
async def chat(run: Run):
    yield "Hello."
