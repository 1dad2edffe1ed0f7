"""A LangGraph graph with a tool, per-run context, shared state and an approval.

pip install -e ".[langgraph]" langchain-openai
OPENAI_API_KEY=... runbus dev examples/langgraph_agent.py
"""

import operator
from dataclasses import dataclass
from typing import Annotated

from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, interrupt

from runbus.adapters.langgraph import LangGraphAdapter
from runbus.agents import App


class Basket(MessagesState):
    items: Annotated[list[str], operator.add]


@dataclass
class Shopper:
    name: str


@tool
async def add_item(item: str, runtime: ToolRuntime[Shopper]) -> Command:
    """Put an item in the basket."""
    done = ToolMessage(f"Added {item} for {runtime.context.name}.", tool_call_id=runtime.tool_call_id)
    return Command(update={"items": [item], "messages": [done]})


@tool
async def check_out(address: str, runtime: ToolRuntime[Shopper]) -> str:
    """Order what is in the basket."""
    answer = interrupt({"reason": "tool_call", "toolCallId": runtime.tool_call_id, "message": f"Order to {address}?"})
    if not (answer and answer.get("approved")):
        return "The shopper declined."
    return f"Ordered {len(runtime.state['items'])} items to {address}."


tools = [add_item, check_out]
model = ChatOpenAI(model="gpt-4.1-mini", stream_usage=True).bind_tools(tools)


async def think(state: Basket) -> dict[str, object]:
    return {"messages": [await model.ainvoke([("system", "You help people shop."), *state["messages"]])]}


builder = StateGraph(Basket, context_schema=Shopper).add_node(think).add_node("tools", ToolNode(tools))
builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
graph = builder.compile(checkpointer=InMemorySaver())  # several hosts need one that they share

app = App()
app.add("shop", LangGraphAdapter(graph, context=lambda run: Shopper(run.owner)))
