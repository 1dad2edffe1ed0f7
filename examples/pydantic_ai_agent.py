"""A pydantic-ai agent with a tool, per-run dependencies, shared state and an approval.

pip install -e ".[pydantic-ai]"
OPENAI_API_KEY=... runbus dev examples/pydantic_ai_agent.py
"""

from dataclasses import dataclass, field

from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, RunContext

from runbus.adapters.pydantic_ai import PydanticAIAdapter
from runbus.agents import App


class Basket(BaseModel):
    items: list[str] = []


@dataclass
class Shopper:
    name: str
    state: Basket = field(default_factory=Basket)  # a field of this name is the AG-UI state


agent = Agent(
    "openai-chat:gpt-4.1-mini",
    instructions="You help people shop.",
    deps_type=Shopper,
    output_type=[str, DeferredToolRequests],
)


@agent.tool
async def add_item(ctx: RunContext[Shopper], item: str) -> str:
    """Put an item in the basket."""
    ctx.deps.state.items.append(item)
    return f"Added {item} for {ctx.deps.name}."


@agent.tool(requires_approval=True)
async def check_out(ctx: RunContext[Shopper], address: str) -> str:
    """Order what is in the basket."""
    return f"Ordered {len(ctx.deps.state.items)} items to {address}."


app = App()
app.add("shop", PydanticAIAdapter(agent, deps=lambda run: Shopper(run.owner)))
