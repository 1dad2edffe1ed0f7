"""Tools for a model, and the gates that every call passes."""

from runbus.tools.gates import Approval, Gates, Verdict
from runbus.tools.outcome import Outcome, ToolError
from runbus.tools.policy import Rule, allow, ask, deny
from runbus.tools.spec import ToolContext, ToolSpec
from runbus.tools.states import Flow, Guard, State
from runbus.tools.tool import Tool, tool

__all__ = [
    "Approval",
    "Flow",
    "Gates",
    "Guard",
    "Outcome",
    "Rule",
    "State",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolSpec",
    "Verdict",
    "allow",
    "ask",
    "deny",
    "tool",
]
