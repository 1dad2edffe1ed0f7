import asyncio
import os
import random
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from nats.errors import Error as NatsError

from tests.chaos.app import LIMIT
from tests.chaos.checker import Checker
from tests.chaos.faults import Cable, Faults
from tests.chaos.traffic import Traffic
from tests.models.fake_provider import FakeProvider, Say
from tests.stack import Caller, Stack, bare, eventually

HERE = Path(__file__).parent
SEED, RUNS = int(os.environ.get("CHAOS_SEED", "1")), int(os.environ.get("CHAOS_RUNS", "2000"))


def model(request):
    if request.body["messages"][-1]["role"] == "tool":
        return Say("".join(f"done{index} " for index in range(5)).strip())
    return Say(calls=[("a", "look", "{}"), ("b", "pay", "{}")])


@pytest.fixture
def provider():
    with FakeProvider() as provider:
        provider.script(model)
        yield provider.environment()


async def play(stack, runs, cables=()):
    async with AsyncExitStack() as cleanup:
        for cable in cables:
            cleanup.callback((await cable.plug_in()).close)
        await asyncio.to_thread(stack.start, 2, 2, 2)
        callers = [await cleanup.enter_async_context(Caller(each.url)) for each in stack.all("delivery")]
        nats = await cleanup.enter_async_context(bare([each.url for each in stack.brokers]))
        traffic, faults, enough = (
            Traffic(callers, nats, SEED),
            Faults(stack, cables, random.Random(SEED)),
            asyncio.Event(),
        )

        async def count_runs():
            await eventually(lambda: len(traffic.runs) >= runs, 1500)
            enough.set()

        async with asyncio.TaskGroup() as group:
            group.create_task(count_runs())
            trouble = group.create_task(faults.cause(enough) if cables else enough.wait())
            await traffic.drive(runs, 24, trouble.done)

        async def nothing_is_left():
            try:
                queued = [await nats.count(f"RUNBUS_{name}") for name in ("REQUESTS", "READY")]
                readers = (await nats.jetstream.stream_info("RUNBUS_LOG")).state.consumer_count
            except (NatsError, TimeoutError):
                return False
            held = [stack.metric(name) for name in ("runbus_runs_active", "runbus_host_runs", "runbus_readers")]
            if is_left := any([*queued, readers, *held]):
                print("left:", queued, readers, held)
                await asyncio.sleep(2)
            return not is_left

        await eventually(nothing_is_left, 120)
        checker = Checker(traffic.runs, stack.notes(), LIMIT)
        found = await checker.check(nats)
    print(f"\nseed {SEED}: {len(traffic.runs)} runs, {checker.recoveries} further attempts, {dict(checker.outcomes)}")
    print(f"faults: {dict(faults.done)}; chunks left to expire: {checker.leftover_chunks}")
    return found, checker


@pytest.mark.timeout(1800)
async def test_every_run_ends_exactly_once_whatever_fails(tmp_path, provider):
    with Stack(tmp_path, HERE / "app.py", nodes=3, drain=5, delivery_drain=1, **provider) as stack:
        cables = [Cable(broker) for broker in stack.brokers]
        stack.settings["nats_url"] = ",".join(cable.url for cable in cables)
        found, checker = await play(stack, RUNS, cables)
        assert found == {}
        assert checker.outcomes["OK"] > RUNS / 2 and checker.outcomes["CANCELLED"] and checker.recoveries
        # A broker in mid-election may refuse anything, and the work is then delivered again. No other crash is excused.
        crashes = [entry["exception"] for service in stack.services for entry in service.logged("task.failed")]
        assert [each for each in crashes if "The broker refused a request" not in each] == []


@pytest.mark.parametrize(
    ("bug", "symptoms"),
    [
        ("forget-steps", {"a finished step ran again", "a side effect was repeated"}),
        ("no-locks", {"two runs were active on a thread"}),
    ],
)
async def test_the_checker_finds_a_planted_bug(tmp_path, provider, bug, symptoms):
    with Stack(tmp_path, HERE / "app.py", PYTHONPATH=HERE / "planted", PLANTED_BUG=bug, **provider) as stack:
        found, _ = await play(stack, 150)
    assert symptoms <= found.keys()
