"""The first gate: what a model wrote, checked against the tool's schema."""

from itertools import islice
from typing import Any, NamedTuple

import msgspec
import referencing
from jsonschema import Draft202012Validator

from runbus.protocol import JsonObject, check_depth
from runbus.tools.outcome import MOST_DEPTH

_MOST_PROBLEMS = 5
_NO_REFERENCES: "referencing.Registry[Any]" = referencing.Registry()  # the default fetches any URL that `$ref` names


class Arguments(NamedTuple):
    values: JsonObject
    """With defaults filled in, so that rules and approvals see what the tool will."""
    missing: list[str]
    problem: str = ""


def read_arguments(given: str | JsonObject, schema: JsonObject) -> Arguments:
    data = (given.strip() or "{}").encode(errors="replace") if isinstance(given, str) else msgspec.json.encode(given)
    if not check_depth(data, MOST_DEPTH):
        return Arguments({}, [], f"they are nested deeper than {MOST_DEPTH} levels")
    try:
        values = msgspec.json.decode(data, type=dict[str, Any])
    except ValueError as error:
        return Arguments({}, [], f"they must be one JSON object ({error})")
    optional = {keyword: rule for keyword, rule in schema.items() if keyword != "required"}
    validator = Draft202012Validator(
        optional, registry=_NO_REFERENCES, format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    for name, field in schema.get("properties", {}).items():
        if values.get(name, ...) is None and not validator.evolve(schema=field).is_valid(None):
            del values[name]  # models write null for what they do not know
    problems = islice(validator.iter_errors(values), _MOST_PROBLEMS)
    problem = "; ".join(f"{each.json_path[:100]}: {each.message[:200]}" for each in problems)
    for name, field in schema.get("properties", {}).items():
        if isinstance(field, dict) and "default" in field and name not in values:
            values[name] = field["default"]
    return Arguments(values, [name for name in schema.get("required", ()) if name not in values], problem)


def schema_for(names: list[str], schema: JsonObject) -> JsonObject:
    """The schema of an answer that gives these fields."""
    fields = {name: schema.get("properties", {}).get(name, {}) for name in names}
    shared: JsonObject = {keyword: schema[keyword] for keyword in ("$defs", "definitions") if keyword in schema}
    return {"type": "object", "properties": fields, "required": names, **shared}


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
