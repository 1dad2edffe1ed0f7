"""The built-in agent."""

from runbus.assistant.assistant import Assistant

__all__ = ["Assistant"]
