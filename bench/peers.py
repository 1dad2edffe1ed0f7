"""How each server is started. Each starter yields the load generator's arguments, and the processes to weigh."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import jwt

from tests.stack import Stack, free_port, wait_until
from tests.stack.processes import Process

HERE = Path(__file__).parent
RIVALS = HERE.parent / ".tools/rivals"
SECRET = "benchmark-" * 4
UNREACHED_LIMITS = {"user_runs_per_minute": 10**7, "max_user_runs": 2000, "max_user_readers": 5000}
SERVE = ["-m", "uvicorn", "--host=127.0.0.1", "--loop=uvloop", "--http=httptools", "--no-access-log", "--backlog=4096"]


class Servers(ExitStack):
    """Processes that start one after another, and end in reverse."""

    def __init__(self, directory, **variables):
        super().__init__()
        self.directory, self.processes = directory, []
        self.environment = os.environ | {"PYTHONPATH": f"{HERE}:{HERE / 'rivals'}"} | variables

    def start(self, *command, port=None):
        server = Process([*map(str, command)], self.directory / f"{len(self.processes)}.log", self.environment)
        self.processes.append(server)
        self.callback(server.stop)
        wait_until(lambda: not server.alive or port is None or listens(port), 60)
        assert server.alive, server.output()

    def serve(self, app, python=sys.executable):
        port = free_port()
        self.start(python, *SERVE, "--port", port, app, port=port)
        return f"http://127.0.0.1:{port}"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def runbus(directory, agent="bench", **options):
    with Stack(directory, HERE / "app.py", **options).start() as stack:
        token = jwt.encode({"sub": "bench", "exp": time.time() + 3600}, SECRET)
        headers = ["--header", "Authorization", f"Bearer {token}"] if "jwt_secret" in options else []
        yield [f"{stack.url}/api/v1/agents/{agent}", *headers], [*stack.brokers, *stack.services]


def direct(directory):
    with Servers(directory) as servers:
        yield [f"{servers.serve('baseline_direct:app')}/agent"], servers.processes


def redis(directory):
    port = free_port()
    with Servers(directory, REDIS_PORT=str(port)) as servers:
        servers.start(
            "redis-server", "--bind", "127.0.0.1", "--port", port, "--appendonly", "yes", "--save", "", port=port
        )
        servers.start(sys.executable, HERE / "baseline_redis.py")
        yield [f"{servers.serve('baseline_redis:app')}/agent"], servers.processes


def write_graph_config(directory):
    config = {"dependencies": [str(HERE / "rivals")], "graphs": {"bench": f"{HERE}/rivals/graph.py:graph"}}
    (directory / "langgraph.json").write_text(json.dumps(config))


def langgraph(directory):
    """The in-memory server, since the one on PostgreSQL needs a licence key."""
    port = free_port()
    write_graph_config(directory)
    quiet = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "1", "LANGSMITH_TRACING": "false"}
    with Servers(directory, LOG_LEVEL="ERROR", **quiet) as servers:
        options = ["--no-browser", "--no-reload", "--allow-blocking", "--n-jobs-per-worker=3000", f"--port={port}"]
        servers.start(RIVALS / "langgraph/bin/langgraph", "dev", *options, port=port)
        yield [f"http://127.0.0.1:{port}", "--graph", "bench"], servers.processes


def aegra(directory):
    """Its fastest set-up: events stay in memory, with no Redis, and PostgreSQL does not wait for the disk."""
    port, store, programs = free_port(), directory / "postgres", RIVALS / "servers/bin"
    write_graph_config(directory)
    directory.chmod(0o777)
    unprivileged = ["setpriv", "--reuid=nobody"] if os.geteuid() == 0 else []  # PostgreSQL refuses to run as root
    subprocess.run([*unprivileged, programs / "initdb", "-U", "postgres", store], check=True, capture_output=True)
    url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
    with Servers(directory, DATABASE_URL=url, LOG_LEVEL="ERROR", ENV_MODE="PRODUCTION") as servers:
        options = ["-D", store, "-h", "127.0.0.1", "-p", port, "-k", "", "--fsync=off"]
        servers.start(*unprivileged, programs / "postgres", *options, port=port)
        yield [servers.serve("aegra_api.main:app", RIVALS / "aegra/bin/python"), "--graph", "bench"], servers.processes


def temporal(directory):
    """The development server, with its store in memory."""
    port, python = free_port(), RIVALS / "temporal/bin/python"
    with Servers(directory, TEMPORAL_ADDRESS=f"127.0.0.1:{port}") as servers:
        options = ["--headless", "--ip=127.0.0.1", f"--port={port}", "--log-level=error"]
        options += ["--dynamic-config-value=history.transferProcessorMaxPollRPS=2000"]  # its 20 add 50 ms to each hop
        servers.start(RIVALS / "servers/bin/temporal", "server", "start-dev", *options, port=port)
        servers.start(python, HERE / "rivals/workflow.py")
        yield [f"{servers.serve('workflow:app', python)}/agent"], servers.processes


STARTERS = {
    "direct": direct,
    "redis": redis,
    "LangGraph": langgraph,
    "Aegra": aegra,
    "Temporal": temporal,
    "runbus": runbus,
    "ag_ui models": partial(runbus, agent="models"),
    "JWT and limits": partial(runbus, jwt_secret=SECRET, **UNREACHED_LIMITS),
    "three nodes": partial(runbus, nodes=3),
    "sync always": partial(runbus, jetstream_config="sync_interval: always"),
}
PEERS = {name: contextmanager(starter) for name, starter in STARTERS.items()}
