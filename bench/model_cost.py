"""CPU per token through `Assistant`, beside iterating the SDK's own stream. The target is at most 1.2x.

python -m bench.model_cost [--tokens N] [--rounds N]

The provider is another process on loopback, so only the reading side's CPU is counted.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from functools import partial

import anthropic
import openai

from runbus.assistant import Assistant
from runbus.models import Endpoint
from runbus.testing import run_agent
from tests.models.fake_provider import KEY, FakeProvider, Raw, Say

HELLO = [{"role": "user", "content": "Hi"}]
PACES = {"burst": 0.0, "paced": 0.001}
"""Seconds between tokens. A real model is paced: each token arrives in a read of its own."""


def serve(pipe, tokens):
    answer = Say(" token" * tokens)
    frames = {False: answer.as_openai(), True: answer.as_anthropic()}

    def paced(request):
        pause = PACES[request.body["model"]]
        for frame in frames[request.is_anthropic]:
            yield frame
            if pause:
                time.sleep(pause)

    with FakeProvider() as provider:
        provider.script(lambda request: Raw(paced(request)))
        pipe.send(provider.url)
        pipe.recv()


async def bare_openai(client, pace):
    stream = await client.chat.completions.create(model=pace, messages=HELLO, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])


async def bare_anthropic(client, pace):
    stream = await client.messages.create(model=pace, messages=HELLO, max_tokens=9, stream=True)
    return "".join([event.delta.text async for event in stream if event.type == "content_block_delta"])


async def through_runbus(assistant):
    return (await run_agent(assistant, "Hi")).text


async def microseconds_per_token(read, tokens):
    started = time.process_time()
    text = await read()
    spent = time.process_time() - started
    assert text == " token" * tokens
    return spent / tokens * 1e6


async def median_costs(reads, tokens, rounds):
    """The reads take turns. The first round only warms up."""
    costs = [[await microseconds_per_token(read, tokens) for read in reads] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*costs[1:], strict=True)]


async def compare(url, tokens, rounds):
    bare = {
        "openai": partial(bare_openai, openai.AsyncOpenAI(base_url=url, api_key=KEY)),
        "anthropic": partial(bare_anthropic, anthropic.AsyncAnthropic(base_url=url, api_key=KEY)),
    }
    print(f"{'provider':<10} {'tokens':<6} {'SDK µs':>8} {'runbus µs':>10} {'ratio':>6}")
    for provider, read_bare in bare.items():
        for pace in PACES:
            assistant = Assistant(Endpoint(f"{provider}:{pace}", base_url=url, api_key=KEY))
            reads = partial(read_bare, pace), partial(through_runbus, assistant)
            sdk, ours = await median_costs(reads, tokens, rounds)
            print(f"{provider:<10} {pace:<6} {sdk:>8.1f} {ours:>10.1f} {ours / sdk:>6.2f}")


def main(description, serve, compare):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs, options.tokens), daemon=True)
    server.start()
    asyncio.run(compare(ours.recv(), options.tokens, options.rounds))
    ours.send("stop")
    server.join()


if __name__ == "__main__":
    main(__doc__, serve, compare)
