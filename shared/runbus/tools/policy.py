"""The last gate: a tool's safety, refined by rules. Of the rules that match, the strictest wins."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from runbus.protocol import JsonObject
from runbus.tools.spec import ToolSpec

Effect = Literal["allow", "ask", "deny"]
_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


@dataclass(frozen=True)
class Rule:
    effect: Effect
    tool: str = "*"
    """A name, in which `*` stands for anything."""
    when: Mapping[str, Any] = field(default_factory=dict)
    """For each argument, the value that it must have or a function that tests it."""
    reason: str = ""

    def matches(self, spec: ToolSpec, arguments: JsonObject) -> bool:
        if unknown := self.unknown_argument(spec):
            raise LookupError(f"a rule tests `{unknown}`, which {spec.name} does not take")
        return fnmatchcase(spec.name, self.tool) and all(
            name in arguments and _passes(arguments[name], test) for name, test in self.when.items()
        )

    def unknown_argument(self, spec: ToolSpec) -> str | None:
        """A misspelt argument would silently turn a rule off."""
        known = spec.parameters.get("properties", {})
        return next((name for name in self.when if name not in known), None) if self.tool == spec.name else None


def allow(tool: str = "*", *, when: Mapping[str, Any] | None = None) -> Rule:
    """Run it with no approval."""
    return Rule("allow", tool, when or {})


def ask(tool: str = "*", *, when: Mapping[str, Any] | None = None) -> Rule:
    """Ask for approval, even of a read."""
    return Rule("ask", tool, when or {})


def deny(tool: str = "*", *, when: Mapping[str, Any] | None = None, reason: str = "") -> Rule:
    """The model, and so the user, is told the `reason`."""
    return Rule("deny", tool, when or {}, reason)


def ruling(spec: ToolSpec, matched: Iterable[Rule]) -> Rule:
    if spec.safety == "destructive":
        return deny(reason="It is destructive, and is never run from a conversation.")
    default = allow() if spec.safety == "read" and spec.approver == "user" else ask()
    if spec.approver == "backend":  # only a rule that names the tool lifts that
        matched = [rule for rule in matched if rule.effect != "allow" or rule.tool == spec.name]
    return max(matched, key=lambda rule: _STRICTNESS[rule.effect], default=default)


def _passes(value: object, test: Any) -> bool:
    result = test(value) if callable(test) else value == test
    if inspect.iscoroutine(result):  # which would count as true
        result.close()
        raise TypeError("a rule's test must not be async; use can_use_tool")
    return bool(result)
