"""What `agent.py` does for the baselines, through runbus's public API."""

import asyncio
import time

from agent import agent

from runbus.agents import App, Run

app = App()


@app.agent("bench")
async def bench(run: Run) -> None:
    props = run.input.forwarded_props
    interval = props["interval"]
    async with run.message() as message:
        for index in range(props["tokens"]):
            if index:
                await asyncio.sleep(interval)
            await message.write(f"{index}:{time.monotonic_ns()} ")


@app.agent("models")
async def with_ag_ui_models(run: Run):
    """The baselines' own agent, whose events are `ag_ui` models."""
    async for event in agent(run.thread_id, run.run_id, run.input.forwarded_props):
        yield event
