"""The shared test agents, and those that only the commands' tests need."""

from pathlib import Path

from runbus.agents import Run
from runbus.errors import AgentError
from tests.stack.agents import app, gate, note


async def flaky(run: Run):
    """Fails until the file that `forwardedProps` names exists."""
    note(run, "start")
    if not Path(run.input.forwarded_props["mended"]).exists():
        await run.say("Half an answer")
        raise AgentError("It is broken.", code=run.input.forwarded_props.get("code"))
    saw = [message["content"] for message in run.messages]
    return {"saw": saw, "parent": run.input.parent_run_id, "owner": run.owner}


for name in ("flaky", "flaky-chat", "flaky-still"):
    app.add(name, flaky)


@app.agent("backlog", concurrency=1)
async def backlog(run: Run):
    await gate(run)


@app.agent("form")
async def form(run: Run):
    if run.resume:
        return [answer.payload for answer in run.resume]
    approval = {"type": "object", "properties": {"approved": {"type": "boolean"}}}
    fields = {"size": {"type": "integer", "minimum": 30}, "note": {"type": "string"}}
    call = {"toolName": "refund", "arguments": {"to": "\x1b[2Kme", "memo": "m" * 300}}
    run.interrupt(
        {"message": "Run refund?", "responseSchema": approval, "metadata": call},
        {"message": "Which shoe?", "responseSchema": {"type": "object", "properties": fields, "required": ["size"]}},
    )
