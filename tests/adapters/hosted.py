"""The examples' agents, and variations on them, in one app. Each name starts with its framework."""

import os
import sys
from pathlib import Path

import openai
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from runbus.adapters.langgraph import LangGraphAdapter
from runbus.adapters.pydantic_ai import PydanticAIAdapter
from runbus.agents import App

sys.path.insert(0, str(Path(__file__).parents[2]))

from examples import langgraph_agent, pydantic_ai_agent

URL = os.environ["OPENAI_BASE_URL"]


class City(BaseModel):
    name: str
    people: int


def explode() -> str:
    """Fails."""
    raise RuntimeError("the database password is hunter2")


def look() -> str:
    """Finds nothing."""
    return "nothing"


def pydantic(retries=0, **details):
    client = openai.AsyncOpenAI(base_url=URL, max_retries=retries)
    return Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)), tools=[explode, look], **details)


def graph(retries=0, **details):
    return create_agent(ChatOpenAI(model="m", base_url=URL, max_retries=retries), [explode, look], **details)


app = App()
app.add("pydantic-shop", pydantic_ai_agent.app.agents["shop"].call)
app.add("pydantic-plain", PydanticAIAdapter(pydantic(), options={"usage_limits": UsageLimits(request_limit=3)}))
app.add("pydantic-city", PydanticAIAdapter(pydantic(output_type=City)))
app.add("pydantic-again", PydanticAIAdapter(pydantic(), idempotent=True), resumable=True)
app.add("pydantic-persistent", PydanticAIAdapter(pydantic(retries=1), idempotent=True), resumable=True)
app.add("langgraph-shop", langgraph_agent.app.agents["shop"].call)
app.add("langgraph-plain", LangGraphAdapter(graph(), config={"recursion_limit": 6}))
app.add("langgraph-city", LangGraphAdapter(graph(response_format=ToolStrategy(City))))
app.add("langgraph-again", LangGraphAdapter(graph(), idempotent=True), resumable=True)
app.add("langgraph-persistent", LangGraphAdapter(graph(retries=1), idempotent=True), resumable=True)
app.add("langgraph-unsaved", LangGraphAdapter(langgraph_agent.builder.compile()))
