"""Run an agent in a unit test, with no broker, under the rules that hold in production."""

from runbus.testing.runner import Outcome, run_agent, run_agent_sync

__all__ = ["Outcome", "run_agent", "run_agent_sync"]
