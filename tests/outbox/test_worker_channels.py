import asyncio
import os
import sys
from pathlib import Path

import pytest

from runbus.errors import DeliveryError, RequestError
from runbus.worker import Worker
from tests.outbox.sending import WORKER_KEY, reaches, send
from tests.stack import eventually

EXAMPLES = Path(__file__).parents[2] / "examples/channels"


def worker(stack, name, on_send=None, replica=0):
    return Worker(stack.all("delivery")[replica].url, key=WORKER_KEY, name=name, on_send=on_send).running()


@pytest.mark.parametrize("replica", [0, 1])
async def test_a_worker_that_is_offline_gets_its_messages_when_it_comes(stack, http, to, replica):
    got = []
    async with worker(stack, "only-tools"):
        message_id = await send(http, to, "Hi", "sms")
        assert (await reaches(http, message_id, "pending", attempts=2))["error"]["code"] == "SEND_FAILED"
    async with worker(stack, "sms", got.append, replica):
        await reaches(http, message_id, "sent")
    assert [(each.id, each.to, each.text) for each in got] == [(message_id, to, "Hi")]


async def test_a_worker_without_the_handler_gives_no_send_handler(stack, http, to):
    async with worker(stack, "mute"):
        view = await reaches(http, await send(http, to, channel="mute"), "dead")
    assert (view["error"]["code"], view["attempts"]) == ("NO_SEND_HANDLER", 1)


async def test_a_handlers_exception_is_retried_and_its_rejection_is_not(stack, http, to):
    problems = [OSError("private"), DeliveryError("No such number.", code="SEND_REJECTED")]

    async def on_send(message):
        raise problems.pop(0)

    async with worker(stack, "sms", on_send):
        view = await reaches(http, await send(http, to, channel="sms"), "dead")
    assert (view["attempts"], view["error"]["message"]) == (2, "No such number.")


async def test_a_conversation_goes_through_ingest_answer_and_on_send(stack, to):
    got = asyncio.Queue()
    async with worker(stack, "sms", got.put) as attached:
        for _ in range(2):
            await attached.ingest("sms", to, "ask", message_id="1")
        [question] = (await got.get()).run["interrupts"]
        await attached.answer("sms", to, question["id"], "red", message_id="2")
        answer = await got.get()
        assert (answer.text, answer.owner) == ("Answered: red", f"channel:sms:{to[1:]}")
        assert answer.run["result"] == {"caller": "channel"}
        with pytest.raises(RequestError, match="not open"):
            await attached.answer("sms", to, question["id"], "blue", message_id="3")
        with pytest.raises(RequestError, match="no worker channel"):
            await attached.ingest("wa", to, "hi", message_id="4")


async def test_the_terminal_chat_example_works(stack):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    environment = os.environ | {"RUNBUS_WORKER_KEY": WORKER_KEY}
    command = sys.executable, EXAMPLES / "terminal_chat.py", stack.url
    chat = await asyncio.create_subprocess_exec(*command, env=environment, **pipes)
    try:
        chat.stdin.write(b"Hello\n")

        async def is_answered():
            return b"To 'ana': 'You said: Hello'" in await chat.stdout.readline()

        await eventually(is_answered, 60)
    finally:
        chat.stdin.close()
        assert await chat.wait() == 0


async def test_during_a_rollout_the_worker_with_the_handler_gets_every_message(stack, http, to):
    got = []
    async with worker(stack, "sms"), worker(stack, "sms", got.append):
        for message_id in [await send(http, to, str(number), "sms") for number in range(12)]:
            await reaches(http, message_id, "sent")
    assert [each.text for each in got] == [str(number) for number in range(12)]
