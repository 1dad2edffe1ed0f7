import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.browser.chatting import counted
from tests.models.fake_provider import failure
from tests.stack import bare, eventually, wait_until


@pytest.mark.parametrize("agent", ["tokens", "strict"])
def test_a_page_reloaded_in_mid_answer_carries_on(chat, gate, agent):
    chat.open(agent, count=20, pauseAt=9, gate=gate).say("Count")
    expect(chat.answers).to_have_text([counted(10)])
    chat.input.fill("half a thought")
    chat.page.reload()
    expect(chat.answers).to_have_text([counted(10)])
    gate.touch()
    expect(chat.answers).to_have_text([counted(20)])
    chat.wait_idle()
    chat.page.reload()
    expect(chat.answers).to_have_text([counted(20)])
    expect(chat.said).to_have_text(["Count"])
    expect(chat.input).to_have_value("half a thought")


def test_an_answer_goes_on_across_a_delivery_restart(chat, stack, gate):
    chat.open("tokens", script="chat.options = {reconnects: 1000, backoffMs: 10}", count=20, pauseAt=9, gate=gate)
    chat.say("Count")
    expect(chat.answers).to_have_text([counted(10)])
    (delivery,) = stack.all("delivery")
    delivery.kill()
    try:
        expect(chat.status).to_contain_text("Reconnecting")
    finally:
        gate.touch()
        delivery.start()
        delivery.wait_ready()
    expect(chat.answers).to_have_text([counted(20)])
    expect(chat.failure).to_have_count(0)


def test_a_killed_hosts_half_sentence_is_taken_back(chat, stack, gate):
    chat.open("order", gate=gate).say("Where is it?")
    expect(chat.answers).to_have_text(["One moment.", "Found it.", "It will"])
    (host,) = stack.all("host")
    host.kill()
    gate.touch()
    stack.add("host").wait_ready()
    expect(chat.answers).to_have_text(["One moment.", "Found it.", "It will arrive."])
    expect(chat.notes).to_contain_text("picked up again")
    expect(chat.page.locator(".reasoning .text")).to_have_text(["Hm."])


def test_stop_cancels_the_run_on_the_server(chat, stack):
    with chat.page.expect_request("**/agents/hold") as request:
        chat.open("hold").say("Wait")
    expect(chat.answers).to_have_text(["half"])
    chat.button("Stop").click()
    expect(chat.notes).to_have_text("Stopped.")
    expect(chat.failure).to_have_count(0)
    expect(chat.input).to_be_focused()
    wait_until(lambda: "aborted:CANCELLED" in dict(stack.journal(request.value.post_data_json["runId"])))


def test_stop_without_a_connection_frees_the_input_at_once(chat):
    chat.open("echo", script="chat.options = {reconnects: 1000}").wait_idle()
    chat.page.route("**/agents/echo", lambda route: route.abort())
    chat.say("one")
    expect(chat.status).to_contain_text("Reconnecting")
    chat.input.press("Escape")
    expect(chat.notes).to_have_text("Stopped.")
    chat.page.unroute("**/agents/echo")
    chat.say("two")
    expect(chat.answers).to_have_text(["You said: two"])
    expect(chat.said).to_have_text(["one", "two"])


def test_a_model_retry_is_shown_while_it_waits(chat, provider):
    provider.script(failure(429, headers={"retry-after": "25"}))
    chat.open("support").say("Hi")
    expect(chat.status).to_contain_text("Trying again (1 of 1)")
    chat.button("Stop").click()
    expect(chat.notes).to_have_text("Stopped.")


def test_ten_reconnects_end_in_a_retry_that_finds_the_same_run(chat, stack):
    chat.open("tokens", script="chat.options = {backoffMs: 1}", count=3).wait_idle()
    runs = []

    def lose_the_answer(route):
        runs.append(route.request.post_data_json["runId"])
        route.fetch()
        route.abort()

    chat.page.route("**/agents/tokens", lose_the_answer)
    chat.say("Count")
    expect(chat.failure).to_contain_text("Connection lost")
    assert runs == [runs[0]] * 11
    chat.page.unroute("**/agents/tokens")
    chat.button("Retry").click()
    expect(chat.answers).to_have_text([counted(3)])
    expect(chat.said).to_have_text(["Count"])
    assert len(stack.journal(runs[0])) == 1


def test_a_retry_that_finds_the_runs_events_expired_shows_its_answer_from_the_thread(chat, stack):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    async def expire(run_id):
        async with bare(stack.nats_url) as nats:

            async def is_settled():
                return not await nats.stored("RUNBUS_REQUESTS", "runbus.run.tokens")

            await eventually(is_settled)
            await nats.jetstream.purge_stream("RUNBUS_LOG", subject=f"runbus.log.*.*.{run_id}")

    chat.open("tokens", script="chat.options = {reconnects: 0}", count=3).wait_idle()
    chat.page.route("**/agents/tokens", lose_the_answer, times=1)
    with chat.page.expect_request("**/agents/tokens") as request:
        chat.say("Count")
    expect(chat.failure).to_contain_text("Connection lost")
    with ThreadPoolExecutor() as apart:  # Playwright has this thread's event loop
        apart.submit(asyncio.run, expire(run_id := request.value.post_data_json["runId"])).result()
    with chat.page.expect_response("**/agents/tokens") as response:
        chat.button("Retry").click()
    assert response.value.status == 410
    expect(chat.answers).to_have_text([counted(3)])
    expect(chat.said).to_have_text(["Count"])
    expect(chat.failure).to_have_count(0)
    assert len(stack.journal(run_id)) == 1


def test_a_message_that_never_arrived_is_back_in_the_input_after_a_reload(chat):
    chat.open("echo", script="chat.options = {reconnects: 0}").wait_idle()
    chat.page.route("**/agents/echo", lambda route: route.abort())
    chat.say("Precious words")
    expect(chat.failure).to_contain_text("Connection lost")
    chat.page.reload()
    expect(chat.input).to_have_value("Precious words")


def test_a_tab_keeps_what_another_tab_said(chat, site):
    chat.open("flaky").wait_idle()
    other = chat.page.context.new_page()
    other.goto(site.url)
    other.wait_for_function("Boolean(chat.send)")
    other.evaluate("chat.send('one')")
    chat.say("two")
    expect(chat.answers.last).to_have_text("Saw: one|Saw: one|two")
    chat.wait_idle()
    chat.button("New chat").click()
    expect(chat.answers).to_have_count(0)
    chat.say("three")
    expect(chat.answers).to_have_text(["Saw: three"])
