"""Puts a run's interrupts to the person at the terminal."""

import json
from typing import Any

from runbus.cli import terminal
from runbus.cli.terminal import as_json, note
from runbus.protocol import JsonObject


def describe(interrupt: JsonObject) -> None:
    """Nothing is shortened: an approval is only worth something if all that it covers was shown."""
    note(interrupt.get("message") or interrupt["reason"], "yellow")
    for name, value in (interrupt.get("metadata") or {}).items():
        facts = value if name == "runbus" and isinstance(value, dict) else {name: value}
        for label, fact in facts.items():
            note(f"  {terminal.one_line(label)}: {as_json(fact)}", style=None)


def answered(interrupt: JsonObject, payload: Any) -> JsonObject:
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def put(interrupt: JsonObject) -> JsonObject:
    """Returns the `resume` entry. Raises EOFError if the input ends first."""
    describe(interrupt)
    schema = interrupt.get("responseSchema") or {}
    properties, required = schema.get("properties") or {}, schema.get("required", ())
    if "approved" in properties and set(required) <= {"approved"}:
        return answered(interrupt, {"approved": terminal.confirm("Approve?")})
    if not properties:
        return answered(interrupt, _value("Answer", schema, required=True))
    values = {name: _value(name, part, required=name in required) for name, part in properties.items()}
    return answered(interrupt, {name: value for name, value in values.items() if value is not None})


def _value(label: str, schema: JsonObject | bool, *, required: bool) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    kinds = schema.get("type") or [each.get("type") for each in schema.get("anyOf", ()) if isinstance(each, dict)]
    kinds = [kinds] if isinstance(kinds, str) else kinds or ["string"]
    if "boolean" in kinds:
        return terminal.confirm(f"{label}?")
    choices = {str(choice): choice for choice in schema.get("enum", ())}
    hint = ", ".join(choices) or schema.get("description")
    while True:
        text = terminal.ask(f"{label} ({hint}):" if hint else f"{label}:")
        if text in choices:
            return choices[text]
        if not text and not required:
            return None
        if text and "string" in kinds:
            return text
        try:
            return json.loads(text)
        except ValueError:
            note(f"This needs a value of type {kinds[0]}.")
