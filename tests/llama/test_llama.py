"""The model layer against a real llama-server. `scripts/get-llama` installs it."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from runbus.models import Endpoint, Model
from runbus.testing import run_agent
from tests.models.asking import ask, conversation, events_of, notices

HOME = Path(__file__).parents[2] / ".tools" / "llama"
pytestmark = pytest.mark.timeout(600)


class Llama:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [HOME / "env/bin/llama-server", "-m", HOME / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
        self.process = subprocess.Popen([*command, "-c", "512", "-np", "1", "-t", "1"], stderr=subprocess.DEVNULL)

    def wait_until_ready(self):
        while self.process.poll() is None:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{self.url}/health").is_success:
                    return
            time.sleep(0.05)
        pytest.fail("llama-server did not start.")

    def endpoint(self, name="smol", max_tokens=24, **options):
        return Endpoint(
            f"llamacpp:{name}", base_url=self.url, max_tokens=max_tokens, options={"temperature": 0, **options}
        )

    def kill(self):
        self.process.kill()
        self.process.wait()


def serve():
    assert (HOME / "model.gguf").exists(), "Run scripts/get-llama first."
    server = Llama()
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill()


llama = pytest.fixture(serve, scope="module", name="llama")
doomed = pytest.fixture(serve, name="doomed")


async def test_it_answers_and_reports_usage(llama):
    outcome = await ask(Model(llama.endpoint()), "What is the capital of France?")
    assert "Paris" in outcome.text
    assert outcome.events[-1]["usage"][0]["outputTokens"] > 0


async def test_an_answer_that_runs_out_of_tokens_is_marked(llama):
    outcome = await ask(Model(llama.endpoint(max_tokens=4, ignore_eos=True)), "Tell me a story.")
    assert notices(outcome, "runbus.truncated")


async def test_an_overflow_leads_to_a_summary_and_an_answer(llama):
    history = conversation(7)
    outcome = await ask(Model(llama.endpoint()), history)
    steps = [(record["purpose"], record["outcome"]) for record in outcome.records]
    assert (steps[0], steps[-1]) == (("answer", "CONTEXT_LENGTH"), ("answer", "OK"))
    assert ("compaction", "OK") in steps
    assert outcome.messages[: len(history)] == history


async def test_a_server_killed_in_mid_answer_is_replaced_by_the_fallback(llama, doomed, monkeypatch):
    model = Model(doomed.endpoint("doomed", 400, ignore_eos=True), fallbacks=[llama.endpoint()], retries=1)

    async def agent(run):
        emit = type(run).emit

        async def emit_then_kill(self, event):
            await emit(self, event)
            if getattr(event, "delta", None):
                doomed.kill()

        monkeypatch.setattr(type(run), "emit", emit_then_kill)
        return await model.stream(run)

    outcome = await run_agent(agent, "What is the capital of France?")
    assert outcome.result["model"] == "llamacpp:smol"
    assert len(events_of(outcome, "TEXT_MESSAGE_START")) == 2
    assert [notice["code"] for notice in notices(outcome, "runbus.retry")] == ["NETWORK"]
    assert [message["content"] for message in outcome.messages[1:]] == [outcome.result["text"]]
    assert "Paris" in outcome.result["text"]
