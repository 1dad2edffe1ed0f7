"""Each feature through each interface, at a usual size and at ten times it:  python -m bench.wide [SECTION ...]"""

import asyncio
import json
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import psutil
import uvloop

from runbus.client import Client
from tests.stack import Stack, bare, eventually, free_port, path_of, request_body, wait_until
from tests.stack.processes import ROOT, fetch, nats_server

RUNBUS = [sys.executable, "-m", "runbus.cli"]


def report(what, **figures):
    shown = (f"{name.replace('_', ' ')} {value:,.{0 if value >= 100 else 1}f}" for name, value in figures.items())
    print(f"{what}: {', '.join(shown)}", flush=True)


def memory(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


async def milliseconds(work, repeats=1):
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        await work()
        samples.append((time.perf_counter() - began) * 1000)
    return statistics.median(samples)


class Bench:
    def __init__(self, stack, http, nats, clients):
        self.stack, self.http, self.nats, self.clients = stack, http, nats, clients
        self.api = f"{stack.url}/api/v1"

    async def run(self, agent, body):
        async with self.http.post(f"{self.api}/agents/{agent}", json=body) as response:
            assert b"RUN_FINISHED" in (await response.read())[-300:]
        return body

    async def get(self, path):
        async with self.http.get(self.api + path) as response:
            return await response.read()

    async def cli(self, *arguments):
        command = [*RUNBUS, *arguments, "--nats-url", self.stack.nats_url]
        await asyncio.to_thread(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)

    async def replay(self):
        for agent, count in (("bench", 100_000), ("bench", 1_000_000), ("one-by-one", 10_000), ("one-by-one", 100_000)):
            body = await self.run(agent, request_body(props={"tokens": count, "interval": 0}))
            await self._replay(
                f"{count:,} events written {'in a burst' if agent == 'bench' else 'one by one'}", body, count
            )

    async def _replay(self, what, body, count):
        ids = body["threadId"], body["runId"]

        async def watch(client):
            assert sum([1 async for _ in client.watch(*ids)]) == count + 4

        ways = {
            "HTTP": lambda: self.get(path_of(body, "/events")),
            "NATS": lambda: self.nats.events(body),
            "client_over_NATS": lambda: watch(self.clients[0]),
            "client_over_HTTP": lambda: watch(self.clients[1]),
            "CLI": lambda: self.cli("watch", *ids, "--json"),
        }
        report(
            f"replay of {what}, events/s",
            **{name: count * 1000 / await milliseconds(way) for name, way in ways.items()},
        )
        near_the_end = await milliseconds(lambda: self.get(path_of(body, f"/events?after={count - 10}")), 5)
        report(
            "  resuming near its end, ms",
            HTTP=near_the_end,
            NATS=await milliseconds(lambda: self.nats.read(body, count - 10), 5),
        )

    async def readers(self):
        for count in (100, 1000):
            await self._readers(count)

    async def _readers(self, count):
        body, delays = request_body(props={"tokens": 150, "interval": 0.04}), []
        await self.nats.submit("bench", body)

        async def read():
            async with self.http.get(self.api + path_of(body, "/events")) as response:
                async for chunk in response.content.iter_any():
                    index, _, emitted = chunk.rpartition(b'"delta":"')[2].partition(b" ")[0].partition(b":")
                    if index.isdigit() and int(index) > 75:  # by then every reader has caught up
                        delays.append((time.monotonic_ns() - int(emitted)) / 1e6)

        await asyncio.gather(*(read() for _ in range(count)))
        report(
            f"{count:,} readers of one run at 25 tokens/s, ms from emit",
            p50=statistics.median(delays),
            p99=statistics.quantiles(delays, n=100)[-1],
        )

    async def idle(self):
        before, streams = {each.kind: memory(each, "VmRSS") for each in self.stack.services}, []
        for count in (1000, 10_000):
            while len(streams) < count:
                streams += await asyncio.gather(
                    *(self.http.post(f"{self.api}/agents/idle", json=request_body()) for _ in range(50))
                )
            await asyncio.sleep(2)
            grown = {
                each.kind: (memory(each, "VmRSS") - before[each.kind]) * 1024 / count for each in self.stack.services
            }
            report(f"{count:,} idle streams of as many runs, KiB each", **grown)
        await self._cancels("beside 10,000 idle streams")

    async def cancel(self):
        await self._cancels("idle")

        async def load():
            while True:
                await self.run("bench", request_body(props={"tokens": 200, "interval": 0.02}))

        paced = []
        for _ in range(400):
            paced.append(asyncio.create_task(load()))
            await asyncio.sleep(0.01)
        await self._cancels("beside 400 runs at 50 tokens/s")
        for task in paced:
            task.cancel()

    async def _cancels(self, what):
        delays = []
        for _ in range(100):
            async with self.http.post(f"{self.api}/agents/idle", json=(body := request_body())) as response:
                await response.content.readuntil(b"TEXT_MESSAGE_END")
                began = time.perf_counter()
                await self.nats.control(body)
                assert b"CANCELLED" in await response.content.read()
                delays.append((time.perf_counter() - began) * 1000)
        report(f"cancel to ending, {what}, ms", p50=statistics.median(delays), worst_of_100=max(delays))

    async def thread(self):
        for count in (2000, 20_000):
            await self._thread(count)

    async def _thread(self, count):
        messages = [
            {"id": uuid.uuid4().hex, "role": ("user", "assistant")[n % 2], "content": "x" * 300} for n in range(count)
        ]
        name = (await self.run("echo", request_body(messages=messages)))["threadId"]
        report(
            f"a thread of {count:,} messages, ms",
            turn_with_append=await milliseconds(
                lambda: self.run("echo", request_body(thread=name, runbus={"history": "append"})), 5
            ),
            turn_sending_all=await milliseconds(
                lambda: self.run("echo", request_body(thread=name, messages=messages)), 5
            ),
            read_by_HTTP=await milliseconds(lambda: self.get(f"/threads/{name}"), 5),
            by_client=await milliseconds(lambda: self.clients[0].thread(name), 5),
            by_CLI=await milliseconds(lambda: self.cli("history", name, "--json")),
        )

    async def state(self):
        for size in (2**17, 2**20):
            costs = {}
            for by, count in (("set_state", 100), ("emit", 20_000)):
                body = request_body(props={"bytes": size, "patches": count, "by": by})
                costs[by] = await milliseconds(lambda body=body: self.run("patches", body)) * 1000 / count
            report(f"a small patch to {size // 1024:,} KiB of state, µs", **costs)

    async def large(self):
        for text in ("x" * 2**20, "x" * 10 * 2**20):
            report(
                f"a request of {len(text) // 2**20} MiB, ms",
                HTTP=await milliseconds(lambda text=text: self.run("echo", request_body(text)), 3),
                client_over_NATS=await milliseconds(lambda text=text: self.clients[0].run("echo", text), 3),
                client_over_HTTP=await milliseconds(lambda text=text: self.clients[1].run("echo", text), 3),
            )

    async def scale(self):
        """All runs are one owner's, each on a thread of its own."""
        done = 0
        for count in (10_000, 100_000, 500_000):
            began, added = time.perf_counter(), count - done
            while done < count:
                for _ in range(500):
                    await self.nats.nats.publish("runbus.run.echo", json.dumps(request_body()).encode())
                done += 500
                await eventually(lambda done=done: self._results_reach(done - 500), 120)
            await eventually(lambda done=done: self._results_reach(done), 120)
            rate = added / (time.perf_counter() - began)
            body = await self.run("bench", request_body(props={"tokens": 50, "interval": 0.002}))
            report(
                f"{count:,} runs and threads stored (at {rate:,.0f} runs/s over NATS), ms",
                a_run=await milliseconds(lambda: self.run("echo", request_body()), 50),
                a_replay=await milliseconds(lambda body=body: self.get(path_of(body, "/events")), 5),
                newest_threads=await milliseconds(lambda: self.get("/threads"), 5),
                a_middle_page=await milliseconds(lambda done=done: self.get(f"/threads?cursor={done}"), 5),
                deleting_one=await milliseconds(lambda body=body: self.clients[1].delete(body["threadId"])),
                errors_by_CLI=await milliseconds(lambda: self.cli("errors", "--json")),
            )

    async def _results_reach(self, count):
        return await self.nats.count("RUNBUS_RESULTS") >= count

    async def backlog(self):
        """Another agent's whole short run, while 200,000 runs are published to one that takes none of them."""

        async def sample(phase, is_over):
            times = []
            while not is_over(times):
                times.append(await milliseconds(lambda: self.run("echo", request_body())))
                await asyncio.sleep(0.01)
            p99, verifier = statistics.quantiles(times, n=100)[-1], memory(self.stack.all("verifier")[0], "VmRSS")
            report(f"a short run {phase}, ms", p50=statistics.median(times), p99=p99, verifier_MiB=verifier)

        await sample("with no backlog", lambda times: len(times) == 1000)
        command = [sys.executable, ROOT / "examples/bulk_publisher.py", "stuck", "night", "200000"]
        with subprocess.Popen(command, env={"RUNBUS_NATS_URL": self.stack.nats_url}) as publisher:
            await sample("during the publishing", lambda _: publisher.poll() is not None)
        await sample("after it", lambda times: len(times) == 1000)

    async def costs(self):
        """What each process spends, for sizing."""
        processes = {each.kind: each for each in self.stack.services} | {"broker": self.stack.broker}

        def spent():
            cpu = {name: sum(psutil.Process(each.pid).cpu_times()[:2]) * 1e6 for name, each in processes.items()}
            return cpu | {"bytes_stored": self.stack.broker.monitor("jsz")["bytes"]}

        async def call(delay, repeats, props):
            await asyncio.sleep(delay)
            for _ in range(repeats):
                await self.run("bench", request_body(props=props))

        for what, callers, repeats, tokens, interval in (("run", 32, 200, 1, 0), ("token", 600, 1, 600, 0.02)):
            before, props = spent(), {"tokens": tokens, "interval": interval}
            await asyncio.gather(*(call(each / 600, repeats, props) for each in range(callers)))
            each = {name: (total - before[name]) / (callers * repeats * tokens) for name, total in spent().items()}
            report(f"µs of CPU for a {what}, with {callers} runs at once", **each)

    async def commands(self):
        def dev():
            port = free_port()
            flags = [
                "--port",
                str(port),
                "--nats-port",
                str(free_port()),
                "--data-dir",
                tempfile.mkdtemp(dir=self.stack.directory),
            ]
            began = time.perf_counter()
            with subprocess.Popen(
                [*RUNBUS, "dev", *flags],
                env={"NATS_SERVER": nats_server()},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as process:
                try:
                    wait_until(lambda: '"name"' in fetch(f"http://127.0.0.1:{port}/api/v1/agents")[1])
                    return (time.perf_counter() - began) * 1000
                finally:
                    process.send_signal(signal.SIGINT)

        report(
            "commands, ms",
            help=await milliseconds(
                lambda: asyncio.to_thread(subprocess.run, [*RUNBUS, "--help"], capture_output=True), 5
            ),
            run=await milliseconds(lambda: self.cli("run", "echo", "hi"), 5),
            dev_to_ready=statistics.median(dev() for _ in range(3)),
        )
        ways = {
            "HTTP": lambda: self.run("echo", request_body()),
            "client_over_NATS": lambda: self.clients[0].run("echo", "hi"),
            "client_over_HTTP": lambda: self.clients[1].run("echo", "hi"),
        }
        report("a whole short run, ms", **{name: await milliseconds(way, 200) for name, way in ways.items()})


SECTIONS = ["commands", "costs", "replay", "readers", "idle", "cancel", "thread", "state", "large", "backlog", "scale"]


async def measure(section):
    async with AsyncExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        stack = cleanup.enter_context(Stack(directory, Path(__file__).with_name("app.py"), max_runs=20_000).start())
        enter = cleanup.enter_async_context
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), raise_for_status=True, timeout=aiohttp.ClientTimeout(900)
        )
        clients = [await enter(Client(url)) for url in (stack.nats_url, stack.url)]
        await getattr(Bench(stack, await enter(session), await enter(bare(stack.nats_url)), clients), section)()
        peaks = {each.kind: memory(each, "VmHWM") for each in stack.services}
        report("  peak memory, MiB", **peaks, broker=memory(stack.broker, "VmHWM"))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name in sys.argv[1:] or SECTIONS:
        uvloop.run(measure(name))
