"""Mixed runs, cut streams and cancels for a long time, then a look for leaks:  python -m bench.soak [MINUTES]"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.stack import Caller, Stack, bare, eventually, request_body

CALLERS, SAMPLES = 16, 10
MOST_GROWTH_MIB = 8


async def one_run(http, chance):
    roll = chance.random()
    if roll < 0.1:
        async with http.open("hold", body := request_body()) as stream:
            await stream.until("TOOL_CALL_ARGS")
            if roll < 0.05:  # the others are abandoned
                await http.cancel(body)
        return
    agent = chance.choice(["tokens", "tokens", "tool", "order", "script", "brief"])
    body = request_body(props={"count": 40, "interval": 0.005, "crash": "boom"}, runbus={"history": "append"})
    await http.run(agent, body)
    await chance.choice([http.events, http.status, http.thread])(body)


async def settled(stack, nats):
    """What is held once no run is going."""

    async def quiet():
        return not (await nats.count("RUNBUS_REQUESTS") or stack.metric("runbus_host_runs"))

    await eventually(quiet)
    await asyncio.sleep(3)
    return {
        "subscriptions": sum(each["subscriptions"] for each in stack.broker.monitor("connz")["connections"]),
        "consumers": stack.broker.monitor("jsz")["consumers"],
        "tasks": [each.metric("runbus_tasks") for each in stack.services],
    }, [round(psutil.Process(each.pid).memory_info().rss / 2**20) for each in stack.services]


async def soak(stack, minutes):
    runs, samples = 0, []
    async with Caller(stack.url) as http, bare(stack.nats_url) as nats:

        async def call(chance, until):
            nonlocal runs
            while time.monotonic() < until:
                await one_run(http, chance)
                await asyncio.sleep(0.1)
                runs += 1

        for sample in range(SAMPLES):
            until = time.monotonic() + minutes * 60 / SAMPLES
            await asyncio.gather(*(call(random.Random(f"{sample}/{each}"), until) for each in range(CALLERS)))
            samples.append(await settled(stack, nats))
            print(f"{runs:,} runs: {samples[-1][0]}; MiB of verifier, delivery and host: {samples[-1][1]}", flush=True)
    (held, early), (still_held, late) = samples[1], samples[-1]
    growth = [after - before for before, after in zip(early, late, strict=True)]
    more_tasks = max(after - before for before, after in zip(held.pop("tasks"), still_held.pop("tasks"), strict=True))
    if max(growth) > MOST_GROWTH_MIB or more_tasks > 2 or held != still_held:
        sys.exit(f"Something leaks: memory grew by {growth} MiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Stack(Path(directory), disconnect_grace=1).start() as running:
        asyncio.run(soak(running, float(sys.argv[1]) if sys.argv[1:] else 15))
