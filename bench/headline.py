"""runbus beside both baselines, on the four workloads of `agui_load.py`, in one run:  python -m bench.headline"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path

import jwt

from tests.stack import Stack, free_port, wait_until
from tests.stack.processes import Process

HERE = Path(__file__).parent
SECRET = "benchmark-" * 4
UNREACHED_LIMITS = {"user_runs_per_minute": 10**7, "max_user_runs": 2000, "max_user_readers": 5000}
VARIANTS = {
    "runbus": {},
    "ag_ui models": {"agent": "models"},
    "JWT and limits": {"jwt_secret": SECRET, **UNREACHED_LIMITS},
    "three nodes": {"nodes": 3},
    "sync always": {"jetstream_config": "sync_interval: always"},
}
SERVE = "-m uvicorn --host 127.0.0.1 --loop uvloop --http httptools --no-access-log --backlog 4096 --port"


class Peer(Process):
    def __init__(self, command, log, port=None, **variables):
        self.port = port
        super().__init__([*map(str, command)], log, os.environ | {"PYTHONPATH": str(HERE)} | variables)

    def is_ready(self):
        with socket.socket() as probe:
            return self.port is None or probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def runbus(directory, agent="bench", **options):
    with Stack(directory, HERE / "app.py", **options).start() as stack:
        token = jwt.encode({"sub": "bench", "exp": time.time() + 3600}, SECRET)
        headers = ["--header", "Authorization", f"Bearer {token}"] if "jwt_secret" in options else []
        yield [f"{stack.url}/api/v1/agents/{agent}", *headers], [*stack.brokers, *stack.services]


@contextmanager
def baseline(directory, name):
    port, redis_port, peers = free_port(), free_port(), []
    commands = [([sys.executable, *SERVE.split(), port, f"baseline_{name}:app"], port)]
    if name == "redis":
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--appendonly", "yes", "--save", ""]
        commands[:0] = [(redis, redis_port), ([sys.executable, HERE / "baseline_redis.py"], None)]
    with ExitStack() as cleanup:
        for command, listens in commands:
            peers.append(Peer(command, directory / f"{len(peers)}.log", listens, REDIS_PORT=str(redis_port)))
            cleanup.callback(peers[-1].kill)
            wait_until(peers[-1].is_ready)
        yield [f"http://127.0.0.1:{port}/agent"], peers


def measure(name, seconds, workload, *levels):
    """Each measurement gets a fresh server, with an empty store."""
    with tempfile.TemporaryDirectory() as directory:
        peer = runbus(Path(directory), **VARIANTS[name]) if name in VARIANTS else baseline(Path(directory), name)
        with peer as (target, processes):
            command = [sys.executable, HERE / "agui_load.py", *target, "-w", workload, "--seconds", seconds]
            command += ["--repeats", 1, "--pids", *(each.pid for each in processes)]
            command += ["--levels", *levels] if levels else []
            output = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if output.returncode:
        sys.exit(f"{name} failed on {workload}: {output.stdout}{output.stderr}")
    print(f"{name}: {output.stdout.strip()}", file=sys.stderr)
    return json.loads(output.stdout)


def compare(options):
    """Peers take turns in each round, because a shared machine's speed drifts by more than they differ."""

    def medians(figure_of, *workload, rounds=options.rounds):
        turns = [
            [figure_of(measure(name, options.seconds, *workload)) for name in options.peers] for _ in range(rounds)
        ]
        return dict(zip(options.peers, map(statistics.median, zip(*turns, strict=True)), strict=True))

    columns, level = {}, options.first_level
    for workload, (column, member) in FIGURES.items():
        if workload in options.workloads:
            columns[column] = medians(itemgetter(member), workload)
    if "paced" in options.workloads:
        columns["paced capacity"] = medians(itemgetter("capacity"), "paced", *range(level, 3001, 100), rounds=1)
        level = columns["paced capacity"].get("redis") or level
        columns["CPU µs per paced token"] = medians(_cpu_per_token, "paced", level)
    return columns, level


def _cpu_per_token(result):
    return result["levels"][0]["server_cpu_us_per_event"]


FIGURES = {
    "burst": ("burst events/s", "events_per_s"),
    "short": ("short runs/s", "runs_per_s"),
    "first": ("first token p50, ms", "first_p50_ms"),
}
TARGETS = [
    ("burst events/s", "direct", "at least", 3),
    ("burst events/s", "redis", "at least", 4),
    ("short runs/s", "redis", "at least", 1.2),
    ("first token p50, ms", "redis", "at most", 3),
    ("paced capacity", "redis", "at least", 2),
    ("CPU µs per paced token", "redis", "at most", 0.5),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", nargs="+", choices=["direct", "redis", *VARIANTS], default=["direct", "redis", "runbus"]
    )
    parser.add_argument("--workloads", nargs="+", default=["burst", "short", "first", "paced"])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--first-level", type=int, default=300, help="paced: where the climb starts")
    parser.add_argument("--rounds", type=int, default=3, help="each figure but paced capacity is their median")
    options = parser.parse_args()
    columns, level = compare(options)
    print(f"\n| | {' | '.join(columns)} |\n| --- |{' --: |' * len(columns)}")
    for name in options.peers:
        cells = [f"{each[name]:,.{2 if each[name] < 10 else 0}f}" for each in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nCPU is that of all server processes, at {level} concurrent runs.\n")
    for column, other, sense, goal in TARGETS:
        ours, theirs = (columns.get(column, {}).get(name) for name in ("runbus", other))
        if ours is not None and theirs:
            met = ours / theirs >= goal if sense == "at least" else ours / theirs <= goal
            print(
                f"{column}: {ours / theirs:.2f}x {other}; the target is {sense} {goal}x: {'met' if met else 'MISSED'}"
            )


if __name__ == "__main__":
    main()
