import asyncio
import resource
from contextlib import AsyncExitStack, closing, suppress

import psutil
import pytest

from tests.access.credentials import API_KEY, token
from tests.stack import Caller, code_of, eventually, path_of, request_body, text_of

GiB = 2**30


def limit_of(response):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (429, "TOO_MANY_REQUESTS")
    assert int(response.headers["retry-after"]) == error["retryAfterSeconds"] >= 1
    return error["details"]["limit"]


async def start_until_refused(callers, agent):
    for count in range(60):
        caller = callers[count % len(callers)]
        response = await caller.post(f"/agents/{agent}", json=request_body())
        if response.status_code != 200:
            return count, response
    raise AssertionError("No limit was reached.")


async def test_a_users_rate_holds_across_replicas_and_troubles_nobody_else(stack):
    one, two = (each.url for each in stack.all("delivery"))
    credential = token()
    async with Caller(one, credential) as here, Caller(two, credential) as there, Caller(one, token()) as other:
        count, refused = await start_until_refused([here, there], "echo")
        assert 12 <= count < 24 and limit_of(refused) == "user_runs_per_minute"
        assert text_of(await other.run("echo")) == "You said: hi"


async def test_active_and_queued_runs_are_counted_across_replicas_and_freed_when_they_end(stack):
    one, two = (each.url for each in stack.all("delivery"))
    credential, bodies = token(), [request_body(thread="t") for _ in range(6)]
    async with Caller(one, credential) as here, Caller(two, credential) as there:
        posts = ((here, there)[index % 2].post("/agents/hold/runs", json=body) for index, body in enumerate(bodies))
        responses = await asyncio.gather(*posts)
        assert [limit_of(each) for each in responses if each.status_code != 202] == ["max_user_runs"] * 3
        await here.delete("/threads/t")

        async def accepted():
            return (await there.post("/agents/echo", json=request_body())).status_code == 200

        await eventually(accepted)


@pytest.fixture
def unhurried(stack):
    """Two more replicas, on which a user meets no limit but `max_user_runs`."""
    replicas = [stack.add("delivery", user_runs_per_minute=100_000, max_user_readers=100) for _ in range(2)]
    try:
        yield [each.wait_ready().url for each in replicas]
    finally:
        for each in replicas:
            each.kill()


async def test_racing_starts_never_pass_a_users_limit_and_ended_or_refused_ones_keep_no_place(unhurried):
    async def race(callers, **members):
        """The requests that were not held back by the limit, with their responses."""
        posts = [(caller, request_body(**members)) for caller in callers * 8]
        responses = await asyncio.gather(*(caller.post("/agents/hold/runs", json=body) for caller, body in posts))
        assert all(limit_of(each) == "max_user_runs" for each in responses if each.status_code == 429)
        return [(body, each) for (_, body), each in zip(posts, responses, strict=True) if each.status_code != 429]

    async def take_every_place_and_leave(callers):
        started = []

        async def is_full():
            started.extend(await race(callers))
            return len(started) >= 3

        await eventually(is_full, 15)  # sooner than a forgotten reservation lapses
        started += await race([here, there])
        assert [response.status_code for _, response in started] == [202] * 3
        for body, _ in started:
            await here.cancel(body)
            await here.events(body)

    credential, unasked = token(), [{"interruptId": "never-asked", "status": "cancelled"}]
    async with Caller(unhurried[0], credential) as here, Caller(unhurried[1], credential) as there:
        for callers in ([here, there], [here], [there], [here, there]):
            await take_every_place_and_leave(callers)
            refused = await eventually(lambda: race([here, there], resume=unasked), 15)
            assert {code_of(response)[1] for _, response in refused} == {"INVALID_RESUME"}


async def test_guests_cannot_dodge_their_limits_with_new_identities(stack):
    async def guest_at(address):
        async with Caller(stack.url) as nobody:
            guest = Caller(stack.url, (await nobody.get("/session")).json()["token"])
        guest.headers["x-forwarded-for"] = address
        return await cleanup.enter_async_context(guest)

    async with AsyncExitStack() as cleanup:
        count, refused = await start_until_refused([await guest_at(f"2001:db8::{n}") for n in range(20)], "echo")
        assert count < 24 and limit_of(refused) == "user_runs_per_minute"
        assert text_of(await (await guest_at("2001:db8:1::1")).run("echo")) == "You said: hi"


async def test_one_user_cannot_fill_the_stores_in_a_day(stack):
    async with Caller(stack.url, token()) as user:
        responses = [await user.post("/agents/inspect", json=request_body("x" * 1_500_000)) for _ in range(3)]
    assert responses[1].status_code == 200 and limit_of(responses[2]) == "user_bytes_per_day"


async def test_a_backend_is_trusted_with_rate(stack):
    async with Caller(stack.url, API_KEY, owner="busy") as backend:
        endings = await asyncio.gather(*(backend.run("echo") for _ in range(30)))
    assert {events[-1]["type"] for events in endings} == {"RUN_FINISHED"}


async def test_a_user_can_hold_only_so_many_streams(stack):
    async with Caller(stack.url, token()) as user:
        await user.start("hold", body := request_body())
        async with AsyncExitStack() as streams:
            for _ in range(8):
                stream = await streams.enter_async_context(user.follow(body))
            assert limit_of(await user.get(path_of(body, "/events"))) == "max_user_readers"
            await user.cancel(body)  # Stop still works
            assert (await stream.rest())[-1]["code"] == "CANCELLED"


@pytest.mark.parametrize(
    ("props", "code", "limit"),
    [
        ({"count": 1, "size": 1_100_000}, "TOO_LARGE", "max_event_bytes"),
        ({"count": 1, "resultSize": 1_100_000}, "TOO_LARGE", "max_event_bytes"),
        ({"count": 10**9, "size": 10_000}, "LIMIT_EXCEEDED", "max_run_bytes"),
    ],
)
async def test_an_agent_that_writes_too_much_is_stopped(stack, props, code, limit):
    async with Caller(stack.url, API_KEY) as backend:
        ending = (await backend.run("tokens", request_body(props=props)))[-1]
    assert (ending["code"], ending["metadata"]["runbus"]["details"]["limit"]) == (code, limit)


async def exchange(port, head, pieces=()):
    """Send a request by hand, stopping once it is answered. Returns the start of the answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answer = asyncio.create_task(reader.read(4096))
    writer.write(f"POST /api/v1/agents/echo HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\n{head}".encode())
    with suppress(ConnectionError), closing(writer):
        for piece in pieces:
            if answer.done():
                break
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)
        return (await answer).decode()
    await asyncio.gather(answer, return_exceptions=True)
    return ""


async def test_huge_and_deep_requests_are_refused_under_a_memory_cap(stack):
    delivery, chunk = stack.add("delivery").wait_ready(), b"100000\r\n" + b" " * 2**20 + b"\r\n"
    cap = psutil.Process(delivery.pid).memory_info().vms + GiB // 4
    resource.prlimit(delivery.pid, resource.RLIMIT_AS, (cap, cap))
    assert " 413 " in await exchange(delivery.port, f"Content-Length: {GiB}\r\n\r\n")
    assert " 413 " in await exchange(delivery.port, "Transfer-Encoding: chunked\r\n\r\n", [chunk] * 1024)
    before = psutil.Process(delivery.pid).memory_info().rss
    assert " 200 " not in await exchange(delivery.port, "X-Padding: ", [b"x" * 2**20] * 200)
    assert psutil.Process(delivery.pid).memory_info().rss - before < 50 * 2**20
    async with Caller(delivery.url, API_KEY) as backend:
        assert code_of(await backend.post("/agents/echo", content=b"[" * 10_000_000)) == (413, "TOO_LARGE")
        assert text_of(await backend.run("echo")) == "You said: hi"
    assert delivery.stop() == 0


async def test_a_request_that_never_finishes_arriving_is_cut_off(stack):
    port = stack.all("delivery")[0].port
    body, head = await asyncio.gather(exchange(port, "Content-Length: 100\r\n\r\n{"), exchange(port, "X-Slow: "))
    assert " 408 " in body and " 200 " not in head
