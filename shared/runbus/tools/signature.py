"""From a function's parameters to a JSON Schema, and from JSON arguments to values of their types."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from runbus.protocol import JsonObject
from runbus.protocol.encoding import pydantic_value
from runbus.tools.spec import ToolContext

_NOTE_FACTS = ("description", "gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")


class Signature:
    """Raises TypeError or NameError for a function that a model could not call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function, include_extras=True)
        self._context_names: list[str] = []
        fields: list[Any] = []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"`{parameter}` cannot be passed by name")
            if name not in hints:
                raise TypeError(f"the parameter `{name}` needs a type")
            if ToolContext in (hints[name], *get_args(hints[name])):
                self._context_names.append(name)
            else:
                default = () if parameter.default is parameter.empty else (parameter.default,)
                fields.append((name, _described(hints[name]), *default))
        self._shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        self.schema = _without_references(msgspec.json.schema(self._shape, schema_hook=_pydantic_schema))
        del self.schema["title"]

    def bind(self, arguments: JsonObject, context: ToolContext) -> dict[str, Any]:
        """Raises `msgspec.ValidationError`. It is lenient because JSON Schema takes 2.0 as an integer."""
        # A null that is the default is left to be one, since `text: str = None` is a common way to write it.
        fields = self.schema["properties"]
        given = {
            name: value
            for name, value in arguments.items()
            if value is not None or fields.get(name, {}).get("default", ...) is not None
        }
        values = msgspec.convert(given, self._shape, strict=False, dec_hook=pydantic_value)
        return msgspec.structs.asdict(values) | dict.fromkeys(self._context_names, context)


def _described(hint: Any) -> Any:
    """`Annotated[str, "The order's number."]` describes a parameter."""
    if get_origin(hint) is not Annotated:
        return hint
    kind, *notes = get_args(hint)
    return Annotated[kind, *(meta for note in notes for meta in _as_meta(note))]


def _as_meta(note: Any) -> list[msgspec.Meta]:
    """Also reads pydantic's `Field`. A note that is not understood is refused: it may be a limit."""
    if isinstance(note, str | msgspec.Meta):
        return [msgspec.Meta(description=note) if isinstance(note, str) else note]
    facts = {name: value for name in _NOTE_FACTS if (value := getattr(note, name, None)) is not None}
    inner = [meta for each in getattr(note, "metadata", ()) for meta in _as_meta(each)]
    if not (facts or inner):
        raise TypeError(f"{note!r} cannot be put in a schema; use msgspec.Meta")
    return [msgspec.Meta(**facts), *inner]


def _pydantic_schema(kind: type[Any]) -> JsonObject:
    if not hasattr(kind, "model_json_schema"):
        raise TypeError(f"{kind.__name__} has no JSON form")
    return _without_references(kind.model_json_schema())


def _without_references(schema: JsonObject) -> JsonObject:
    """Several providers cannot follow `$ref`, and a question about one field must stand alone."""
    definitions = schema.pop("$defs", {})

    def inline(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inline(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("$ref"), str):
            return {key: inline(value, inside) for key, value in node.items()}
        name = node["$ref"].rpartition("/")[2]
        if name in inside:
            raise TypeError(f"the type {name} contains itself")
        return inline(definitions[name] | {key: node[key] for key in node if key != "$ref"}, (*inside, name))

    inlined: JsonObject = inline(schema, ())
    return inlined
