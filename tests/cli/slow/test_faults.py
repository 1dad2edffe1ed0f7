import subprocess
import sys

from runbus.client import SyncClient
from tests.stack import Stack, wait_until
from tests.stack.processes import ROOT, Process


def test_a_full_backlog_and_an_agent_without_a_host_are_seen_and_dealt_with(offline, tmp_path, monkeypatch):
    with Stack(tmp_path, app=ROOT / "examples/hello.py", max_backlog=3).start(deliveries=0) as stack:
        monkeypatch.setenv("RUNBUS_NATS_URL", stack.nats_url)
        (host := stack.all("host")[0]).stop()
        command = [sys.executable, str(ROOT / "examples/bulk_publisher.py"), "hello", "night", "5"]
        publisher = Process(command, tmp_path / "publisher.log")
        try:
            wait_until(lambda: "maximum messages per subject exceeded" in publisher.output(), 60)
            host.start()
            consumer = [sys.executable, ROOT / "examples/bulk_consumer.py", "hello", tmp_path / "results.db", "5"]
            assert subprocess.check_output(consumer, text=True, timeout=60) == "Collected 5 results.\n"
            assert publisher.process.wait(60) == 0
        finally:
            publisher.kill()

        host.stop()
        with SyncClient(stack.nats_url) as client:
            waiting = client.start("hello", "Hi")
            assert offline("agents", "remove", "hello", "--yes").out == "Removed hello.\n"
            wait_until(lambda: client.status(waiting.thread_id, waiting.run_id).status == "failed")
            assert client.agents() == []


def test_doctor_names_each_fault_with_its_fix(offline, tmp_path, monkeypatch):
    with Stack(tmp_path, app=ROOT / "examples/hello.py").start(deliveries=0) as stack:
        monkeypatch.setenv("RUNBUS_NATS_URL", stack.nats_url)
        for service in stack.services:
            service.kill()
        (tmp_path / "runbus.toml").write_text("lease = 1\n")
        done = offline("doctor", "--json")
    troubles = {each["check"]: each for each in done.json["findings"] if each["level"] != "ok"}
    assert (done.code, troubles.keys()) == (1, {"settings", "verifier", "delivery", "agents"})
    assert "runbus agents remove hello" in troubles["agents"]["fix"]


def test_doctor_names_the_node_whose_copies_are_offline(offline, tmp_path):
    def warnings():
        findings = offline("doctor", "--json", "--nats-url", stack.nats_url).json["findings"]
        return [each["message"] for each in findings if (each["check"], each["level"]) == ("stores", "warning")]

    with Stack(tmp_path, nodes=3).start(hosts=0, deliveries=0) as stack:
        assert warnings() == []
        stack.brokers[2].stop()
        wait_until(lambda: "RUNBUS_LOG has no live copy on nats2." in warnings(), 60)
