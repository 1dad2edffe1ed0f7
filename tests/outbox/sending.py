"""What the outbox's tests do again and again."""

import json

from tests.stack import eventually

API_KEY, WORKER_KEY = "backend-key-0123456789", "worker-key-0123456789"
OLD_SECRET = "whsec_b2xkIGtleSB0aGF0IGlzIGJlaW5nIHJldGlyZWQ="
APP_SECRET, TOKEN, NUMBER_ID = "the-meta-app-secret", "the-meta-access-token", "1065403522"


async def send(http, to, text="Hello", channel="hook", **members):
    response = await http.post("/messages", json={"channel": channel, "to": to, "text": text, **members})
    assert response.status_code == 202, response.text
    return response.json()["id"]


async def publish(nats, to, text="Hello", channel="hook", **members):
    await nats.jetstream.publish(f"runbus.send.{channel}", json.dumps({"to": to, "text": text, **members}).encode())


async def reaches(http, message_id, status, attempts=0):
    async def view():
        found = (await http.get(f"/messages/{message_id}")).json()
        return found if found.get("status") == status and found["attempts"] >= attempts else None

    return await eventually(view)


async def said_on(http, owner, thread="chat"):
    found = (await http.get(f"/threads/{thread}", headers={"runbus-owner": owner})).json()
    return [message.get("content") for message in found.get("messages", [])]
