"""The smallest event that takes a reader from one state to another."""

from collections.abc import Iterator
from typing import Any

from runbus.errors import SerializationError
from runbus.protocol.encoding import encode
from runbus.protocol.events import Event, StateDelta, StateSnapshot
from runbus.protocol.messages import JsonObject
from runbus.protocol.patch import same

_PROTOTYPE_KEYS = ("__proto__", "prototype")  # the official client may refuse a path through these
_LEAST_OPERATION_BYTES = len('{"op":"remove","path":""}')


def diff_state(old: Any, new: Any) -> Event | None:
    """The smaller of a snapshot and a patch, or None when the two JSON values are equal."""
    snapshot = StateSnapshot(snapshot=new)
    snapshot_size = len(encode(snapshot))
    if same(old, new):
        return None
    operations, least_size = [], 0
    for operation in _changes(old, new, ""):
        least_size += _LEAST_OPERATION_BYTES + len(operation["path"])
        if least_size >= snapshot_size:
            return snapshot
        operations.append(operation)
    delta = StateDelta(delta=operations)
    try:
        return delta if len(encode(delta)) < snapshot_size else snapshot
    except SerializationError:  # a patch nests its values deeper than a snapshot does
        return snapshot


def _changes(old: Any, new: Any, path: str) -> Iterator[JsonObject]:
    if isinstance(old, list) and isinstance(new, list):
        yield from _list_changes(old, new, path)
    elif isinstance(old, dict) and isinstance(new, dict) and not any(k in old or k in new for k in _PROTOTYPE_KEYS):
        for key in old:
            if key not in new:
                yield {"op": "remove", "path": _below(path, key)}
        for key, value in new.items():
            if key not in old:
                yield {"op": "add", "path": _below(path, key), "value": value}
            elif not same(old[key], value):
                yield from _changes(old[key], value, _below(path, key))
    else:
        yield {"op": "replace", "path": path, "value": new}


def _list_changes(old: list[Any], new: list[Any], path: str) -> Iterator[JsonObject]:
    # Setting the common tail aside makes an insertion or a removal one operation, wherever it is.
    old_end, new_end = len(old), len(new)
    while old_end != new_end and old_end and new_end and same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    for index in range(min(old_end, new_end)):
        if not same(old[index], new[index]):
            yield from _changes(old[index], new[index], f"{path}/{index}")
    for index in reversed(range(new_end, old_end)):
        yield {"op": "remove", "path": f"{path}/{index}"}
    for index in range(old_end, new_end):
        yield {"op": "add", "path": f"{path}/{index}", "value": new[index]}


def _below(path: str, key: str) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
