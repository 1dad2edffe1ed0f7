"""A model that does as it is told, and ways to read what came of it."""

import json

from tests.models.fake_provider import Say


def calling(*calls):
    """Each call is a tool's name, or a name and its arguments. All get one id, as they do from some servers."""
    pairs = [(call, {}) if isinstance(call, str) else call for call in calls]
    return Say(calls=[("call_1", name, json.dumps(arguments)) for name, arguments in pairs])


def do(*calls):
    """What a user says to make the `obedient` model call tools."""
    return json.dumps(calls)


def obedient(request):
    last = request.body["messages"][-1]
    said = last["content"].rpartition("\n\n")[2] if last["role"] == "user" else ""
    return calling(*json.loads(said)) if said.startswith("[") else Say("Done.")


def results(events):
    return [json.loads(event["content"]) for event in events if event["type"] == "TOOL_CALL_RESULT"]


def codes(events):
    return ["OK" if result["ok"] else result["error"]["code"] for result in results(events)]


def answering(interrupts, payload=None):
    """Approvals, unless there is another payload."""
    payload = {"approved": True} if payload is None else payload
    return [{"interruptId": each["id"], "status": "resolved", "payload": payload} for each in interrupts]


def kinds(interrupts):
    return [each["metadata"]["runbus"]["kind"] for each in interrupts]


def offered(request):
    return [each["function"]["name"] for each in request.body.get("tools", ())]


def told(request):
    """The tool results that the model was given."""
    return [json.loads(message["content"]) for message in request.body["messages"] if message["role"] == "tool"]
