"""Where a customer is: lifecycle states, which decide what can be called, and flows, which the model steers by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runbus.errors import ConfigError
from runbus.protocol import JsonObject


@dataclass(frozen=True)
class Guard:
    """A profile field that must be known before a call."""

    name: str
    question: str = ""
    tools: Sequence[str] | None = None
    """The tools that need it. None is all of the state's."""
    schema: JsonObject = field(default_factory=lambda: {"type": "string", "maxLength": 1000})


@dataclass(frozen=True)
class State:
    name: str
    tools: Sequence[str] | None = None
    """The tools that may be called in it. None is all."""
    guards: Sequence[Guard | str] = ()
    on_success: Mapping[str, str] = field(default_factory=dict)
    """From a tool to the state that its success leads to."""
    description: str = ""
    """Told to the model."""

    def __post_init__(self) -> None:
        # `"cart" in "clear_cart"` is true, so a string in place of a list would allow too much.
        lists = [self.tools, self.guards, *(guard.tools for guard in self.all_guards)]
        if any(isinstance(each, str) for each in lists):
            raise ConfigError(f"The tools and guards of the state {self.name!r} must be lists.")

    @property
    def all_guards(self) -> list[Guard]:
        return [Guard(each) if isinstance(each, str) else each for each in self.guards]

    def allows(self, tool: str) -> bool:
        return self.tools is None or tool in self.tools

    def guards_of(self, tool: str) -> list[Guard]:
        return [guard for guard in self.all_guards if guard.tools is None or tool in guard.tools]

    def named_tools(self) -> list[str]:
        return [*self.on_success, *(self.tools or ()), *(name for each in self.all_guards for name in each.tools or ())]


@dataclass(frozen=True)
class Flow:
    name: str
    goals: Sequence[str]
    """In the order in which the model should pursue them."""
    on_success: Mapping[str, str] = field(default_factory=dict)
    """From a tool to the goal that its success completes."""

    def __post_init__(self) -> None:
        if isinstance(self.goals, str) or not self.goals or len(set(self.goals)) < len(self.goals):
            raise ConfigError(f"The flow {self.name!r} needs a list of goals, each named once.")
        if unknown := set(self.on_success.values()) - set(self.goals):
            raise ConfigError(f"The flow {self.name!r} has no goal {unknown.pop()!r}.")

    def describe(self, completed: Sequence[str]) -> str:
        upcoming = next((goal for goal in self.goals if goal not in completed), None)
        marks = dict.fromkeys(completed, "done") | ({upcoming: "next"} if upcoming else {})
        lines = [f"{number}. {goal} ({marks.get(goal, 'later')})" for number, goal in enumerate(self.goals, 1)]
        return "\n".join([f"Goals of the flow {self.name}:", *lines])
