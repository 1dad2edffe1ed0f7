"""RFC 6902 patches, applied whole or not at all, at a cost that follows the patch and not the document."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec

from runbus.errors import SerializationError, VerificationError
from runbus.protocol.encoding import MAX_DEPTH, check_depth, encode
from runbus.protocol.messages import JsonObject
from runbus.protocol.rules import shorten, violation

MAX_COPIED_BYTES = 8 * 2**20
"""For one patch. Each `copy` can double the document."""

_OPERANDS = {"add": "value", "replace": "value", "test": "value", "move": "from", "copy": "from", "remove": "path"}
_BAD_ESCAPE = re.compile(r"~(?![01])")
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


def same(left: Any, right: Any) -> bool:
    """Equality of JSON values: unlike in Python, true is not 1."""
    if left is right:
        return True
    if left != right:
        return False
    with suppress(UnicodeEncodeError):  # comparing the JSON is only a short cut
        if msgspec.json.encode(left) == msgspec.json.encode(right):
            return True
    return _same_kinds(left, right)


def _same_kinds(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return all(_same_kinds(member, right[key]) for key, member in left.items())
    if isinstance(left, list):
        return all(map(_same_kinds, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def malformed_operation(operation: JsonObject) -> str | None:
    """What is wrong with the operation's shape, if anything."""
    name = operation.get("op")
    if not isinstance(name, str):
        return "`op` must be a string"
    if name not in _OPERANDS:
        return None
    if _OPERANDS[name] == "value" and "value" not in operation:
        return f"`{name}` needs a `value`"
    for field in ("path", "from") if _OPERANDS[name] == "from" else ("path",):
        pointer = operation.get(field)
        if not isinstance(pointer, str) or pointer[:1] not in ("", "/") or _BAD_ESCAPE.search(pointer):
            return f"`{field}` must be a JSON Pointer, such as /items/0"
    return None


def apply_patch(document: Any, patch: list[JsonObject]) -> Any:
    """The patched document, which shares what is unchanged with the old one. Raises VerificationError."""
    patched = Document(document)
    patched.apply(patch)
    return patched.read()


class _Misfit(Exception):
    """Why an operation does not apply."""


class Document:
    """A JSON value that takes patches.

    It changes only containers that nobody else has seen. Any other is copied, one level deep, on its first change.
    """

    __slots__ = ("_copied_bytes", "_private", "_root", "_undo")

    def __init__(self, value: Any) -> None:
        self._root = {"": value}  # in a holder, so that the whole value is a member like any other
        self._private: dict[int, Any] = {}
        self._undo: list[Callable[[], Any]] = []
        self._copied_bytes = 0

    def read(self) -> Any:
        """The value, which later patches will leave as it is."""
        self._private.clear()
        return self._root[""]

    def apply(self, patch: list[JsonObject], event_type: str = "STATE_DELTA", item_id: str | None = None) -> None:
        self._copied_bytes = 0
        try:
            for index, operation in enumerate(patch):
                try:
                    self._perform(operation)
                except (_Misfit, SerializationError) as misfit:
                    for undo in reversed(self._undo):
                        undo()
                    raise _refusal(event_type, item_id, index, operation, misfit) from None
        finally:
            self._undo.clear()

    def _perform(self, operation: JsonObject) -> None:
        if problem := malformed_operation(operation):
            raise _Misfit(problem)
        name = operation["op"]
        if name not in _OPERANDS:
            raise _Misfit("RFC 6902 has no such operation")
        path = _keys(operation["path"])
        if name == "test":
            if not same(self._get(path), operation["value"]):
                raise _Misfit("the value there is different")
        elif name == "remove":
            self._remove(path)
        elif name == "move":
            source = _keys(operation["from"])
            if len(path) > len(source) and path[: len(source)] == source:
                raise _Misfit("a value cannot move into itself")
            value = self._get(source)
            if len(path) > len(source):
                _encode_for(path, value)
            self._remove(source)
            self._put(path, value, replace=False)
        elif name == "copy":
            data = _encode_for(path, self._get(_keys(operation["from"])))
            self._copied_bytes += len(data)
            if self._copied_bytes > MAX_COPIED_BYTES:
                raise _Misfit(f"one patch may copy at most {MAX_COPIED_BYTES} bytes")
            self._put(path, msgspec.json.decode(data), replace=False)
        else:
            _encode_for(path, operation["value"])
            self._put(path, operation["value"], replace=name == "replace")

    def _get(self, path: list[str]) -> Any:
        value: Any = self._root
        for key in path:
            value = value[_slot(value, key)]
        return value

    def _private_parent(self, path: list[str]) -> Any:
        parent: Any = self._root
        for key in path[:-1]:
            slot = _slot(parent, key)
            child = parent[slot]
            if isinstance(child, dict | list) and id(child) not in self._private:
                child = child.copy()
                self._private[id(child)] = child
                self._set(parent, slot, child)
            parent = child
        return parent

    def _set(self, parent: Any, slot: str | int, value: Any) -> None:
        self._undo.append(partial(parent.__setitem__, slot, parent[slot]))
        parent[slot] = value

    def _put(self, path: list[str], value: Any, *, replace: bool) -> None:
        parent, key = self._private_parent(path), path[-1]
        if replace or (isinstance(parent, dict) and key in parent):
            self._set(parent, _slot(parent, key), value)
        elif isinstance(parent, dict):
            parent[key] = value
            self._undo.append(partial(parent.pop, key))
        else:
            at_end = isinstance(parent, list) and key in ("-", str(len(parent)))
            index = len(parent) if at_end else _slot(parent, key)
            parent.insert(index, value)
            self._undo.append(partial(parent.pop, index))

    def _remove(self, path: list[str]) -> None:
        parent = self._private_parent(path)
        slot = _slot(parent, path[-1])
        if parent is self._root:
            self._set(parent, slot, None)
        else:
            restore = parent.insert if isinstance(parent, list) else parent.__setitem__
            self._undo.append(partial(restore, slot, parent.pop(slot)))


def _keys(pointer: str) -> list[str]:
    keys = [key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")]
    if "__proto__" in keys or ("constructor", "prototype") in pairwise(keys):
        raise _Misfit("JavaScript clients refuse a path through a prototype")
    return keys


def _slot(parent: Any, key: str) -> Any:
    if isinstance(parent, dict) and key in parent:
        return key
    if isinstance(parent, list) and _INDEX.fullmatch(key) and int(key) < len(parent):
        return int(key)
    raise _Misfit(f"there is no {shorten(key)!r} on its path")


def _encode_for(path: list[str], value: Any) -> bytes:
    """Refuses a value that would make the document too deep to be sent in a snapshot."""
    data = encode(value)
    if len(path) > MAX_DEPTH or not check_depth(data, MAX_DEPTH - len(path)):
        raise _Misfit(f"the result would be nested deeper than {MAX_DEPTH} levels")
    return data


def _refusal(
    event_type: str, item_id: str | None, index: int, operation: JsonObject, misfit: Exception
) -> VerificationError:
    summary = shorten(f"{operation.get('op')} {operation.get('path')}")
    return violation("patch-failed", event_type, item_id, f"operation {index} ({summary!r}) fails, as {misfit}")
