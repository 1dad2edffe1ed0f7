"""The agents that the tests run. `forwardedProps` steer them, and they note what they do in a shared journal."""

import asyncio
import json
import os
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from runbus.agents import App, Run
from runbus.errors import AbortError, AgentError, RateLimitError


@asynccontextmanager
async def lifespan():
    if "LIFESPAN_FAILS" in os.environ:
        raise ConnectionError(os.environ["LIFESPAN_FAILS"])
    yield {"pool": "open"}


app = App(lifespan=lifespan)


def note(run, word):
    row = {"run": run.run_id, "thread": run.thread_id, "word": word, "pid": os.getpid(), "at": time.time()}
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(json.dumps(row) + "\n")


async def gate(run, name="gate"):
    """Wait until the file that `forwardedProps` names exists."""
    path = (run.input.forwarded_props or {}).get(name)
    while path and not Path(path).exists():
        await asyncio.sleep(0.01)


@app.agent("echo", description="Repeats what it is told.")
async def echo(run: Run):
    yield f"You said: {run.text}"


@app.agent("inspect")
async def inspect(run: Run):
    note(run, "start")
    await gate(run)
    await run.say("ok")
    said = [message.get("content") for message in run.messages]
    return {
        "owner": run.owner,
        "claims": run.claims,
        "deps": run.deps,
        "saw": said,
        "state": run.state,
        "key": run.model_key,
    }


async def script(run: Run):
    """Emits `events`, then raises or returns as it is told."""
    props = run.input.forwarded_props
    for event in props.get("events", []):
        await run.emit(event)
    if "crash" in props:
        raise RuntimeError(props["crash"])
    if "fail" in props:
        raise AgentError(props["fail"], code=props.get("code"))
    return props.get("result")


app.add("script", script)
app.add("lenient", script, verify=False)


@app.agent("tokens")
async def tokens(run: Run):
    props = run.input.forwarded_props
    note(run, "start")
    async with run.message() as message:
        for index in range(props.get("count", 10)):
            await message.write(f"{index} ".ljust(props.get("size", 0), "x"))
            if index == props.get("pauseAt"):
                await gate(run)
            await asyncio.sleep(props.get("interval", 0))
    return props.get("resultSize", 0) * "r" or None


async def hold(run: Run):
    """Waits at its gate, or for ever, with a step, a message and a tool call open."""
    note(run, "start")
    try:
        await run.emit({"type": "STEP_STARTED", "stepName": "wait"})
        async with run.message() as message, run.tool_call("look") as call:
            await message.write("half")
            await call.write("{}")
            await (gate(run) if (run.input.forwarded_props or {}).get("gate") else asyncio.Event().wait())
        await run.emit({"type": "STEP_FINISHED", "stepName": "wait"})
        note(run, "done")
    finally:
        await asyncio.sleep(0)
        try:
            await run.emit({"type": "CUSTOM", "name": "bye", "value": 1})
        except AbortError as error:
            note(run, f"aborted:{error.code}")


app.add("hold", hold)
app.add("hasty", hold, timeout=0.5)
app.add("impatient", hold, queue_timeout=0.5, concurrency=1)
app.add("pairs", hold, concurrency=2)
app.add("brief", echo, keep_threads=0)
app.add("staff", echo, require_claims={"role": "staff"}, allow_overrides=False)


@app.agent("tool")
async def tool(run: Run):
    async with run.tool_call("weather", id="call-1") as call:
        await call.write('{"city":')
        await call.write('"Oslo"}')
    await run.tool_result("call-1", {"rain": True})
    await run.set_state({"city": "Oslo", "note": None, "log": ["x" * 200]})
    await run.set_state(run.state | {"rain": True})
    await run.say("It rains.")


async def order(run: Run):
    """Three steps, of which the second can be held in mid-sentence."""
    props = run.input.forwarded_props or {}

    async def look_up() -> dict[str, int]:
        note(run, "look-up")
        await run.say("Found it.")
        await run.set_state({"found": True})
        return {"total": 42}

    async def explain() -> None:
        note(run, "explain")
        async with run.reasoning() as thought:
            await thought.write("Hm.")
        async with run.message() as message:
            await message.write("It will ")
            await run.set_state({"found": True, "explained": True})
            await gate(run)
            await message.write("arrive.")

    def charge(idempotency_key: str) -> str:
        note(run, "charge")
        return idempotency_key

    note(run, "start")
    await run.say("One moment.")
    found = await run.step("look-up", look_up)
    await run.step("explain", explain, idempotent=props.get("idempotent", True))
    if run.attempt <= props.get("busy", 0):
        raise RateLimitError(retry_after_seconds=props.get("retryAfter"))
    await run.step("charge", charge)
    return found


app.add("order", order, resumable=True)
app.add("once", order, resumable=True, attempts=1)


@app.agent("block")
async def block(run: Run):
    note(run, "start")
    await run.say("before")
    await asyncio.sleep(0.1)
    time.sleep(run.input.forwarded_props["seconds"])
    await run.say("after")


@app.agent("unruly")
async def unruly(run: Run):
    async def leave():
        sys.exit(3)

    if run.text == "exit":
        await asyncio.create_task(leave())
    while True:
        with suppress(Exception, asyncio.CancelledError):
            await run.say("Still here.")
            await asyncio.sleep(0.05)


@app.agent("approve")
async def approve(run: Run):
    props = run.input.forwarded_props or {}
    for answer in run.resume:
        note(run, f"answer:{answer.status}")
        await gate(run)
    if props.get("fail"):
        raise AgentError("It broke.")
    if (run.text == "refund" and not run.input.resume) or (run.resume and props.get("askAgain")):
        schema = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
        run.interrupt("Refund?", id="q", response_schema=schema, expires_in=props.get("expiresIn"))
    return [[answer.interrupt.message, answer.payload] for answer in run.resume]
