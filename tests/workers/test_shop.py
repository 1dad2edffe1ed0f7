"""The example shop, with the official client as its customer."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from examples.shop.backend import TOOLS, Order, Shop
from runbus.worker import Worker
from tests.assistant.scripts import answering, codes, do, kinds, results
from tests.stack import eventually, request_body
from tests.stack.processes import ROOT, Process
from tests.workers.keys import WORKER_KEY, token_for

SHOP = ROOT / "examples/shop"


class SlowBank(Shop):
    def __init__(self):
        super().__init__()
        self.asked, self.release = asyncio.Queue(), asyncio.Event()

    async def pay_back(self, cents, idempotency_key):
        await super().pay_back(cents, idempotency_key)
        self.asked.put_nowait(idempotency_key)
        await self.release.wait()


@pytest.fixture(scope="module")
def hosts(stack):
    hosts = [stack.add("host", SHOP / "app.py") for _ in range(2)]
    yield [host.wait_ready() for host in hosts]
    for host in hosts:
        host.kill()


@asynccontextmanager
async def customer(stack, owner):
    command = ["node", Path(__file__).with_name("customer.mjs"), f"{stack.url}/api/v1/agents/shop", token_for(owner)]
    pipe = asyncio.subprocess.PIPE
    node = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=2**24)

    async def send(text=None, resume=None):
        node.stdin.write(json.dumps({"text": text} if text else {"resume": resume}).encode() + b"\n")
        return json.loads(await node.stdout.readline())

    try:
        yield send
    finally:
        if node.returncode is None:
            node.kill()
        await node.communicate()


async def test_a_question_an_approval_a_denial_and_a_host_killed_in_mid_refund(stack, hosts, owner, caller):
    shop = SlowBank()
    shop.orders["B7"] = Order("B7", "someone else", {"teapot": 1}, 2800, "2 Low St")
    async with Worker(stack.url, key=WORKER_KEY, tools=TOOLS, deps=shop).running(), customer(stack, owner) as send:
        too_soon = await send(do(("checkout", {"cents": 0})))
        assert codes(too_soon["events"]) == ["PERMISSION_DENIED"]
        found = await send(do(("search", {"query": "Kettle"}), ("add_to_cart", {"product": "kettle"})))
        assert results(found["events"])[0]["result"] == {"kettle": 4500}

        where = await send(do(("checkout", {"cents": 4500})))
        assert kinds(where["interrupts"]) == ["question"]
        sure = await send(resume=answering(where["interrupts"], {"address": "1 High St"}))
        assert (kinds(sure["interrupts"]), len(shop.orders)) == (["approval"], 1)
        order = results((await send(resume=answering(sure["interrupts"])))["events"])[0]["result"]
        assert (order["owner"], order["address"]) == (owner, "1 High St")

        denied = await send(do("delete_account", ("refund", {"order_id": order["id"], "cents": 99_999})))
        assert (codes(denied["events"]), denied["interrupts"]) == (["PERMISSION_DENIED"] * 2, [])
        greedy = await send(do(*(("refund", {"order_id": name, "cents": 4501}) for name in ("B7", order["id"]))))
        refused = results((await send(resume=answering(greedy["interrupts"])))["events"])
        assert [each["error"]["message"][:14] for each in refused] == ["The customer h", "At most 4500 c"]
        assert shop.payouts == {}

        asked = await send(
            do(("load_skill", {"name": "returns"}), ("refund", {"order_id": order["id"], "cents": 4500}))
        )
        assert "scratched" in results(asked["events"])[0]["result"]
        before = [len(host.logged("tool.start")) for host in hosts]
        refunding = asyncio.create_task(send(resume=answering(asked["interrupts"])))
        key = await shop.asked.get()
        next(host for host, count in zip(hosts, before, strict=True) if len(host.logged("tool.start")) > count).kill()
        assert await shop.asked.get() == key
        shop.release.set()
        done = await refunding

    assert shop.payouts == {key: 4500}
    assert [message["content"] for message in done["messages"][-2:]] == [
        '{"ok":true,"result":"Refunded 4500 cents."}',
        "Done.",
    ]
    assert (await caller.thread(done["events"][0]))["messages"][-2:] == done["messages"][-2:]
    records = (await caller.get("/telemetry/turn-calls?limit=1000")).json()["calls"]
    decisions = [(each["gate"], each["decision"]) for each in records if each["kind"] == "decision"]
    assert {("state", "deny"), ("guard", "ask"), ("policy", "deny"), ("approval", "allow")} <= set(decisions)


async def test_the_backend_runs_as_a_program_and_stops_on_sigterm(stack, hosts, caller, tmp_path):
    command = [sys.executable, str(SHOP / "backend.py"), stack.url]
    backend = Process(command, tmp_path / "backend.log", os.environ | {"RUNBUS_WORKER_KEY": WORKER_KEY})
    try:
        await eventually(lambda: stack.metric("runbus_workers") == 1, 60)
        assert codes(await caller.run("shop", request_body(do("list_orders")))) == ["OK"]
        assert backend.stop() == 0, backend.output()
    finally:
        backend.kill()
