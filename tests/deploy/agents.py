"""The stack's agents, and an assistant with a local tool and one on a worker."""

import asyncio

from runbus.assistant import Assistant
from runbus.tools import tool
from tests.stack.agents import app


@tool(safety="read")
async def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} has shipped"


@tool(safety="read")
async def stock(item: str) -> str:
    """Count an item. It runs on a worker."""
    await asyncio.sleep(1.2)  # long enough for the host to ask after it
    return f"3 of {item}"


app.add(
    "helper", Assistant("openai:big", fallbacks=["openai:small"], retries=1, tools=[look_up], worker_tools=["stock"])
)
