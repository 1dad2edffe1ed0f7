"""CPU per token through each adapter in a run, beside its framework's own AG-UI endpoint.

python -m bench.adapter_cost [--tokens N] [--rounds N]

The provider is another process on loopback. An endpoint is called through ASGI, so it pays for no socket; a run has
each event verified in this process, and pays for no broker. The remote adapter is set beside a bare SSE reader.
"""

import json
from functools import partial

import httpx2
from ag_ui_langgraph import LangGraphAgent, add_langgraph_fastapi_endpoint
from fastapi import FastAPI, Request
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter

from bench.model_cost import main, median_costs
from runbus.adapters.langgraph import LangGraphAdapter
from runbus.adapters.pydantic_ai import PydanticAIAdapter
from runbus.adapters.remote import RemoteAdapter
from runbus.testing import run_agent
from tests.models.fake_provider import KEY, FakeProvider, Raw, Say
from tests.stack import request_body


def serve(pipe, tokens):
    chunks = [{"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": " token"}] * tokens
    events = [{"type": "TEXT_MESSAGE_START", "messageId": "m"}, *chunks, {"type": "TEXT_MESSAGE_END", "messageId": "m"}]
    remote = Raw([f"data: {json.dumps(event)}\n\n" for event in [*events, {"type": "RUN_FINISHED"}]])
    model = Raw(Say(" token" * tokens).as_openai())
    with FakeProvider() as provider:
        provider.script(lambda request: remote if request.path == "/agent" else model)
        pipe.send(provider.url)
        pipe.recv()


async def own_endpoint(client, path):
    """Counts the tokens without parsing, since a reader's work is not the endpoint's."""
    response = await client.post(path, json=request_body())
    return " token" * response.content.count(b'"delta":" token"')


async def bare_reader(client, url):
    async with client.sse(url, method="POST", json=request_body()) as frames:
        return "".join([json.loads(frame.data).get("delta", "") async for frame in frames])


async def through_runbus(adapter):
    return (await run_agent(adapter, "Hi")).text


async def through_open(adapter):
    """For an adapter whose lifespan is open already, as it is on a host."""
    return await through_runbus(adapter.__call__)


async def compare(url, tokens, rounds):
    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key=KEY)))
    graph = create_agent(ChatOpenAI(model="m", base_url=url, api_key=KEY), checkpointer=InMemorySaver())
    remote, api = RemoteAdapter(f"{url}/agent"), FastAPI()

    @api.post("/pydantic-ai")
    async def pydantic_ai(request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    add_langgraph_fastapi_endpoint(api, LangGraphAgent(name="a", graph=graph), "/langgraph")
    add_langgraph_fastapi_endpoint(api, LangGraphAgent(name="a", graph=graph, emit_raw_events=False), "/lean")
    async with (
        httpx2.AsyncClient(transport=httpx2.ASGITransport(api), base_url=url) as inside,
        httpx2.AsyncClient() as outside,
        remote.lifespan(),
    ):
        own, hosted_graph = partial(own_endpoint, inside), partial(through_runbus, LangGraphAdapter(graph))
        pairs = {
            "pydantic-ai": (partial(own, "/pydantic-ai"), partial(through_runbus, PydanticAIAdapter(agent))),
            "LangGraph, its defaults": (partial(own, "/langgraph"), hosted_graph),
            "LangGraph, no RAW events": (partial(own, "/lean"), hosted_graph),
            "remote": (partial(bare_reader, outside, f"{url}/agent"), partial(through_open, remote)),
        }
        print(f"{'':<25} {'its own µs':>10} {'runbus µs':>10} {'ratio':>6}")
        for name, reads in pairs.items():
            theirs, ours = await median_costs(reads, tokens, rounds)
            print(f"{name:<25} {theirs:>10.1f} {ours:>10.1f} {ours / theirs:>6.2f}")


if __name__ == "__main__":
    main(__doc__, serve, compare)
