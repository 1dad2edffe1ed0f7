"""The agents under chaos. They write down what they really did, for the checker to hold against the log."""

import asyncio
import json
import os
from pathlib import Path

from runbus.agents import App, Run
from runbus.assistant import Assistant
from runbus.errors import AgentError, RateLimitError
from runbus.tools import ToolContext, allow, tool

LIMIT = 3
app = App()


def note(run_id, word, attempt=None):
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(json.dumps({"run": run_id, "word": word, "attempt": attempt}) + "\n")


async def speak(run, name):
    async with run.message() as message:
        for index in range(5):
            await message.write(f"{name}{index} ")
            await asyncio.sleep(0.03)


async def plain(run: Run):
    note(run.run_id, "start")
    await speak(run, "plain")
    props = run.input.forwarded_props
    if props.get("large"):
        await run.emit({"type": "CUSTOM", "name": "large", "value": "x" * 1_200_000})
    if props.get("fail"):
        raise AgentError("As asked.")


async def stepped(run: Run):
    async def think(name: str) -> str:
        note(run.run_id, f"/{name}#1", run.attempt)
        await speak(run, name)
        return name

    async def charge() -> None:
        note(run.run_id, "/charge#1", run.attempt)
        await asyncio.sleep(0.03)

    await run.step("first", think, "first", idempotent=True)
    await run.step("charge", charge)
    await run.set_state({"charged": run.run_id})
    if run.attempt == 1 and run.input.forwarded_props.get("fail"):
        raise RateLimitError
    await run.step("second", think, "second", idempotent=True)


@tool(safety="read")
async def look(ctx: ToolContext) -> str:
    await asyncio.sleep(0.03)
    return "found"


@tool(safety="write")
async def pay(ctx: ToolContext) -> str:
    note(ctx.run_id, "pay")
    await asyncio.sleep(0.03)
    return "paid"


app.add("assistant", Assistant("openai:m", tools=[look, pay], rules=[allow()]), attempts=5)
app.add("plain", plain)
app.add("stepped", stepped, resumable=True, attempts=5)
app.add("limited", stepped, resumable=True, attempts=5, concurrency=LIMIT)
