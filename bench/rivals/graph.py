"""The agent as a graph of one node, for LangGraph's server and Aegra. Its events are `custom` stream data."""

from typing import TypedDict

from agent import agent
from langgraph.graph import START, StateGraph
from langgraph.types import StreamWriter


class Request(TypedDict):
    threadId: str
    runId: str
    forwardedProps: dict


async def answer(request: Request, writer: StreamWriter):
    async for event in agent(request["threadId"], request["runId"], request["forwardedProps"]):
        writer(event.model_dump(mode="json", by_alias=True, exclude_none=True))


graph = StateGraph(Request).add_node(answer).add_edge(START, "answer").compile()
