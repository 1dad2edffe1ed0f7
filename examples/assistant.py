"""An assistant with a tool that just runs, and one that needs the user's approval.

runbus dev examples/assistant.py
runbus run notes "Note that the boiler is due for a service."

Set OPENAI_API_KEY, or MODEL and its key. Without one a mock model answers, and calls no tool.
"""

import os
from collections import defaultdict
from typing import Annotated

from runbus.agents import App
from runbus.assistant import Assistant
from runbus.tools import ToolContext, ToolError, tool

NOTES = defaultdict(list)  # a real app keeps these in its database


@tool(safety="read")
async def list_notes(ctx: ToolContext) -> list[str]:
    """The user's notes, oldest first."""
    return NOTES[ctx.owner]


@tool(safety="write")
async def add_note(ctx: ToolContext, text: Annotated[str, "The note, in the user's own words."]) -> str:
    """Save a note."""
    if text in NOTES[ctx.owner]:
        raise ToolError("That note is already there.")
    NOTES[ctx.owner].append(text)
    return "Saved."


app = App()
app.add(
    "notes",
    Assistant(
        os.environ.get("MODEL", "openai:gpt-4.1-mini"),
        instructions="You keep the user's notes. Answer briefly.",
        tools=[list_notes, add_note],
    ),
)
