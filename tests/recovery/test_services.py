import asyncio
import signal

import httpx2
import pytest

from tests.stack import Caller, bare, code_of, eventually, path_of, request_body, text_of

PACED = {"count": 200, "interval": 0.005, "pauseAt": 150}
WHOLE = "".join(f"{index} " for index in range(200))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
async def test_losing_the_verifier_loses_and_repeats_no_event(start, gate, how):
    stack = start()
    [old] = stack.all("verifier")
    async with (
        Caller(stack.url) as http,
        http.open("tokens", body := request_body(props=PACED | {"gate": str(gate)})) as stream,
    ):
        await stream.until("TEXT_MESSAGE_CONTENT", 20)
        old.signal(how)
        stack.add("verifier")
        await stream.until("TEXT_MESSAGE_CONTENT", 151)
        old.signal(signal.SIGCONT)
        gate.touch()
        assert text_of(await stream.rest()) == WHOLE
        assert stream.ids == list(range(204))
        assert (await http.thread(body))["messages"][-1]["content"] == WHOLE
    assert len(stack.journal(body["runId"])) == 1
    await eventually(lambda: stack.metric("runbus_runs_active") == 0)
    assert stack.metric("runbus_runs_total") == 1


async def test_a_run_ends_even_when_its_host_and_its_verifier_die_together(start):
    stack = start()
    async with Caller(stack.url) as http, http.open("hold", request_body()) as stream:
        await stream.until("TOOL_CALL_ARGS")
        for service in (*stack.all("host"), *stack.all("verifier")):
            service.kill()
        stack.add("verifier")
        assert (await stream.rest())[-1]["code"] == "HOST_LOST"


async def test_requests_and_cancels_wait_for_a_verifier(start):
    stack = start()
    stack.all("verifier")[0].kill()
    async with Caller(stack.url) as http:
        kept, cancelled = request_body(), request_body()
        answers = await asyncio.gather(http.start("echo", kept), http.start("hold", cancelled))
        assert {each["status"] for each in (*answers, await http.status(kept))} == {"queued"}
        await http.cancel(cancelled)
        stack.add("verifier")
        assert text_of(await http.events(kept)) == "You said: hi"
        assert (await http.events(cancelled))[-1]["code"] == "CANCELLED"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_delivery_replica_that_goes_cancels_nothing_and_its_reader_resumes_elsewhere(start, gate, how):
    stack = start(deliveries=2, disconnect_grace=0, delivery_drain=0)
    first, second = stack.all("delivery")
    body = request_body(props=PACED | {"gate": str(gate)})
    async with Caller(first.url) as one, Caller(second.url) as two, bare(stack.nats_url) as nats:
        async with one.open("tokens", body) as stream:
            await stream.until("TEXT_MESSAGE_CONTENT", 20)
            first.signal(how)
            with pytest.raises(httpx2.TransportError):  # a clean end would pass for a whole answer
                await stream.rest()
        assert first.process.wait(30) == (0 if how == signal.SIGTERM else -how)
        gate.touch()
        assert text_of(stream.events + await two.events(body, stream.ids[-1])) == WHOLE
        assert await nats.count("RUNBUS_CONTROL") == 0


@pytest.mark.parametrize("how", ["restart", "freeze"])
async def test_a_broker_outage_longer_than_the_lease_only_pauses_runs(start, gate, how):
    stack = start()
    async with (
        Caller(stack.url) as http,
        http.open("tokens", body := request_body(props=PACED | {"gate": str(gate)})) as stream,
    ):
        await stream.until("TEXT_MESSAGE_CONTENT", 20)
        stack.broker.stop() if how == "restart" else stack.broker.signal(signal.SIGSTOP)
        await eventually(lambda: not any(service.is_ready() for service in stack.services))
        assert all(service.ops("/health")[0] == 200 for service in stack.services)
        await asyncio.sleep(2.5 if how == "restart" else 0)  # the outage itself; a freeze takes as long to be noticed
        stack.broker.start() if how == "restart" else stack.broker.signal(signal.SIGCONT)
        gate.touch()
        assert text_of(await stream.rest()) == WHOLE
        assert text_of(await http.run("pairs", request_body(props={"gate": str(gate)}))) == "half"  # by the ready queue
    assert len(stack.journal(body["runId"])) == 1


async def test_a_nearly_full_store_refuses_new_runs_and_lets_accepted_ones_end(start, gate):
    stack = start(store_bytes="64MiB")
    async with Caller(stack.url) as http, bare(stack.nats_url) as nats:
        await http.start("hold", accepted := request_body(props={"gate": str(gate)}))
        cap = (await nats.jetstream.stream_info("RUNBUS_LOG")).config.max_bytes
        for _ in range(int(cap * 0.85) // 500_000):
            await nats.jetstream.publish("runbus.log.filler.a.b", b" " * 500_000)
        await eventually(lambda: stack.all("verifier")[0].logged("store.nearly_full"))
        assert code_of(await http.post("/agents/echo", json=request_body())) == (503, "UNAVAILABLE")
        gate.touch()
        assert (await http.events(accepted))[-1]["type"] == "RUN_FINISHED"
        await nats.jetstream.purge_stream("RUNBUS_LOG")
        await eventually(lambda: stack.all("verifier")[0].logged("store.has_room"))
        assert text_of(await http.run("echo")) == "You said: hi"


async def test_a_full_backlog_refuses_only_that_agent(start):
    stack = start(max_backlog=3)
    async with Caller(stack.url) as http:
        for _ in range(3):
            await http.start("hold", request_body())
        assert code_of(await http.post("/agents/hold/runs", json=request_body())) == (503, "UNAVAILABLE")
        assert text_of(await http.run("echo")) == "You said: hi"


async def test_expired_events_say_so_while_the_thread_stays_and_nothing_else_does(start):
    stack = start(keep_events=4, keep_results=4)
    async with Caller(stack.url) as http, bare(stack.nats_url) as nats:
        await http.run("tokens", body := request_body(props={"count": 1, "size": 1_200_000}))
        await http.run("brief")
        await http.run("script", {"messages": [], "forwardedProps": {"fail": "No."}})

        async def left():
            return {
                each.config.name: each.state.messages
                for each in await nats.jetstream.streams_info()
                if each.state.messages
            }

        async def only_the_named_thread():
            found = await left()
            return (
                found.keys() == {"RUNBUS_AGENTS", "RUNBUS_THREADS", "RUNBUS_HISTORIES"} and found["RUNBUS_THREADS"] == 1
            )

        await eventually(only_the_named_thread)
        assert code_of(await http.get(path_of(body, "/events"))) == (410, "EXPIRED")
        assert code_of(await http.post("/agents/tokens", json=body)) == (410, "EXPIRED")
        assert (await http.status(body))["status"] == "finished"
        assert len((await http.thread(body))["messages"]) == 2
    assert len(stack.journal(body["runId"])) == 1


async def test_half_a_run_is_never_served_as_the_whole(start):
    stack = start()
    async with Caller(stack.url) as http, bare(stack.nats_url) as nats:
        events = await http.run("tokens", body := request_body(props={"count": 30, "interval": 0.005}))
        await nats.jetstream.purge_stream("RUNBUS_LOG", keep=1)
        assert code_of(await http.get(path_of(body, "/events"))) == (410, "EXPIRED")
        assert (await nats.read(body))["error"]["code"] == "EXPIRED"
        assert await http.events(body, len(events) - 2) == events[-1:]


def test_a_refused_credential_is_reported_and_not_hammered(start):
    stack = start(0, 0, 0, broker_config="authorization { user: right, password: right-password }")
    good = stack.add("verifier", nats_user="right", nats_password="right-password")
    bad = stack.add("verifier", nats_user="right", nats_password="wrong-password")
    good.wait_ready()
    asyncio.run(eventually(lambda: bad.logged("broker.refused")))
    stack.add("delivery", nats_user="right", nats_password="right-password").wait_ready()
    assert len(bad.logged("broker.refused")) <= 3 and not bad.is_ready()
    assert "wrong-password" not in bad.output() and bad.stop() == 0


async def test_a_verifier_grows_streams_but_never_shrinks_one_below_what_it_holds(start):
    stack = start(0, 1, 0, store_bytes="64MiB")
    async with bare(stack.nats_url) as nats:
        for _ in range(20):
            await nats.jetstream.publish("runbus.log.filler.a.b", b" " * 500_000)
        caps = [(await nats.jetstream.stream_info("RUNBUS_LOG")).config.max_bytes]
        for size in ("16MiB", "128MiB"):
            stack.add("verifier", store_bytes=size).wait_ready()
            caps.append((await nats.jetstream.stream_info("RUNBUS_LOG")).config.max_bytes)
        assert caps[0] == caps[1] < caps[2] and await nats.count("RUNBUS_LOG") == 20


async def test_a_run_id_is_still_known_when_its_thread_has_expired_before_its_events(start):
    stack = start()
    async with Caller(stack.url) as http, bare(stack.nats_url) as nats:
        events = await http.run("brief", body := request_body("first"))

        async def expired():
            return not await nats.count("RUNBUS_THREADS")

        await eventually(expired)
        assert code_of(await http.post("/agents/brief", json=body | {"messages": []})) == (409, "RUN_CONFLICT")
        assert await http.run("brief", body) == events
        assert len(await nats.results(body, "runbus.results.*.finished.>")) == 1
