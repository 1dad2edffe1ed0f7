"""Uses the demo agents from a plain script. Start `runbus dev`, then: python examples/client_script.py [URL]"""

import sys

from runbus.client import SyncClient
from runbus.errors import RateLimitError

with SyncClient(sys.argv[1] if len(sys.argv) > 1 else None) as client:
    # Stream an answer as it is written.
    for event in client.stream("chat", "Hello"):
        if event["type"] == "TEXT_MESSAGE_CONTENT":
            print(event["delta"], end="", flush=True)
    print()

    # Start a run in the background. Any process can wait for it by its ids.
    started = client.start("weather", "Oslo")
    print(client.wait(started.thread_id, started.run_id).result)

    # Answer a question, in a second run on the same thread.
    asked = client.run("refund", "Refund my order.")
    answer = {"interruptId": asked.interrupts[0]["id"], "status": "resolved", "payload": {"approved": True}}
    print(client.run("refund", thread_id=asked.thread_id, history="append", resume=[answer]).text)

    # A failure is raised as the class that the agent raised.
    try:
        client.run("fail", "RATE_LIMIT")
    except RateLimitError as error:
        print(f"{error.code}: wait {error.retry_after_seconds} s")
