"""What runbus adds to a tool call, on a real broker with real services. The targets are 2 ms local and 5 ms remote.

python -m bench.tool_cost [--calls N] [--rounds N]

A model asks for many writes at once, and a rule allows them. They run one at a time and do nothing but read the clock,
so the time from one to the next is all overhead: gates, stored steps, the result's event, logs, metrics and records.
It is the dearest case, since the first call of a turn is judged within the model's step.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from runbus.agents import App
from runbus.assistant import Assistant
from runbus.tools import allow, tool
from runbus.worker import Worker
from tests.assistant.scripts import do, obedient, results
from tests.models.fake_provider import FakeProvider
from tests.stack import Caller, Stack, request_body
from tests.stack.processes import ROOT

TARGETS = {"local": 2.0, "remote": 5.0}


async def clock(order_id: str, cents: int) -> float:
    return time.monotonic()


local, remote = (tool(safety="write", name=name)(clock) for name in TARGETS)
app = App()
app.add("bench", Assistant("openai:m", tools=[local], worker_tools=["remote"], rules=[allow()], max_tool_calls=10_000))


async def milliseconds_between_calls(caller, name, calls):
    events = await caller.run("bench", request_body(do(*[(name, {"order_id": "A1", "cents": 5})] * calls)))
    moments = [each["result"] for each in results(events)]
    assert len(moments) == calls
    return [(later - earlier) * 1000 for earlier, later in itertools.pairwise(moments)]


async def measure(url, calls, rounds):
    async with Worker(url, tools=[remote]).running(), Caller(url) as caller:
        print(f"{'tool':<7} {'median ms':>10} {'p99 ms':>8} {'target':>7}")
        for name, target in TARGETS.items():
            runs = [await milliseconds_between_calls(caller, name, calls) for _ in range(rounds + 1)]
            gaps = [gap for run in runs[1:] for gap in run]  # The first warms up.
            p99 = statistics.quantiles(gaps, n=100)[-1]
            print(f"{name:<7} {statistics.median(gaps):>10.2f} {p99:>8.2f} {target:>7.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with FakeProvider() as provider, tempfile.TemporaryDirectory() as directory:
        provider.script(obedient)
        with Stack(
            Path(directory), Path(__file__).resolve(), PYTHONPATH=ROOT, **provider.environment()
        ).start() as stack:
            asyncio.run(measure(stack.url, options.calls, options.rounds))


if __name__ == "__main__":
    main()
