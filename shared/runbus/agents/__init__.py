"""What an agent's author imports."""

from runbus.agents.app import Agent, App
from runbus.agents.run import Run
from runbus.agents.writers import Writer
from runbus.lifecycle.interrupts import Answer
from runbus.lifecycle.options import AgentOptions

__all__ = ["Agent", "AgentOptions", "Answer", "App", "Run", "Writer"]
