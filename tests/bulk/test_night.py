"""A night's work from the example publisher and consumer. BULK_RUNS sets its size; `-s` shows the figures."""

import asyncio
import json
import math
import os
import sqlite3
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from runbus.client import Client
from tests.bulk.agents import LIMIT
from tests.stack import Stack, eventually
from tests.stack.processes import ROOT, Process

RUNS = int(os.environ.get("BULK_RUNS", 20_000))
DEADLINE = 300 + RUNS / 25
MiB = 2**20


class Observer:
    """Asks the chat agent a few times a second, and weighs the processes."""

    def __init__(self, stack):
        self.stack, self.phase, self.stopped = stack, "idle", False
        self.first_tokens, self.memory, self.store = defaultdict(list), defaultdict(int), 0

    async def watch(self):
        async with Client(self.stack.url) as client:
            while not self.stopped:
                phase, began = self.phase, time.perf_counter()
                async for event in client.stream("chat", "Hi"):
                    if event["type"] == "TEXT_MESSAGE_CONTENT":
                        self.first_tokens[phase].append(1000 * (time.perf_counter() - began))
                if len(self.first_tokens[phase]) % 10 == 1:
                    self.weigh()
                await asyncio.sleep(0.02)

    def weigh(self):
        for process in (*self.stack.services, self.stack.broker):
            if process.alive:
                kind = getattr(process, "kind", "nats-server")
                self.memory[kind] = max(self.memory[kind], psutil.Process(process.pid).memory_info().rss)
        self.store = max(self.store, self.stack.broker.monitor("jsz")["bytes"])

    def report(self):
        yield f"store: {self.store / MiB:.0f} MiB at most"
        yield "peak memory: " + ", ".join(f"{kind} {size / MiB:.0f} MiB" for kind, size in self.memory.items())
        for phase, times in self.first_tokens.items():
            median, p99 = (sorted(times)[math.ceil(len(times) * share) - 1] for share in (0.5, 0.99))
            yield f"chat's first token, {phase}: median {median:.1f} ms, p99 {p99:.1f} ms of {len(times)}"


def most_at_once(journal, killed_pid):
    """A killed host's runs count until the last thing that it noted."""
    rows = sorted((float(at), word, int(pid), run) for at, word, pid, run in map(str.split, journal.splitlines()))
    died_at = max(at for at, _, pid, _ in rows if pid == killed_pid)
    active, most = set(), 0
    for at, word, pid, run in rows:
        (active.add if word == "begin" else active.discard)((pid, run))
        most = max(most, len(active))
        if at == died_at:
            active = {each for each in active if each[0] != killed_pid}
    return most


@pytest.mark.timeout(3 * DEADLINE)
async def test_every_result_is_collected_once_within_the_limit_despite_a_killed_host_and_a_stopped_consumer(tmp_path):
    path = tmp_path / "results.db"
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(Stack(tmp_path, app=Path(__file__).with_name("agents.py")).start(hosts=2))
        database = cleanup.enter_context(closing(sqlite3.connect(path, timeout=60)))

        def example(name, *arguments):
            command = [sys.executable, str(ROOT / f"examples/bulk_{name}.py"), "nightly", *arguments, str(RUNS)]
            process = Process(command, tmp_path / f"{name}.log", os.environ | {"RUNBUS_NATS_URL": stack.nats_url})
            cleanup.callback(process.kill)
            return process

        async def reached(share):
            async def is_there():
                await asyncio.sleep(0.1)
                ended = await asyncio.to_thread(stack.all("verifier")[0].metric, "runbus_runs_total", agent="nightly")
                return ended >= RUNS * share

            await eventually(is_there, DEADLINE)

        observer = Observer(stack)
        watching = asyncio.create_task(observer.watch())
        await eventually(lambda: len(observer.first_tokens["idle"]) >= 200, 120)

        began, observer.phase = time.monotonic(), "during publishing"
        publisher, consumer = example("publisher", "night"), example("consumer", str(path))

        async def end_of_publishing():
            await eventually(lambda: not publisher.alive, DEADLINE)
            observer.phase = "after publishing"
            return time.monotonic() - began

        publishing = asyncio.create_task(end_of_publishing())
        await reached(0.2)
        consumer.kill()
        victim = stack.all("host")[0]
        victim.kill()
        stack.add("host")
        await reached(0.6)
        consumer.start()
        published_in = await publishing
        await eventually(lambda: not consumer.alive, DEADLINE)
        seconds, observer.stopped = time.monotonic() - began, True
        await watching
        observer.weigh()

        assert (publisher.process.returncode, consumer.process.returncode) == (0, 0), consumer.output()
        results = {
            run: json.loads(event).get("result") for run, event in database.execute("SELECT run, event FROM results")
        }
        assert results == {f"night-{item}": f"Summarise ticket {item}." for item in range(RUNS)}
        assert database.execute("SELECT count(*) FROM results").fetchone() == (RUNS,)
        most = most_at_once(stack.settings["JOURNAL"].read_text(), victim.pid)
        assert 1 < most <= LIMIT
        print(f"\n{RUNS:,} runs in {seconds:.0f} s ({RUNS / seconds:.0f} a second); published in {published_in:.1f} s")
        print(f"at most {most} at once, of {LIMIT} allowed", *observer.report(), sep="\n")
