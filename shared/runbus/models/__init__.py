"""Calls to language models from any agent, with retries, fallbacks and compaction."""

from runbus.models.answer import Answer, ToolRequest
from runbus.models.endpoint import Endpoint
from runbus.models.model import Model, check
from runbus.models.settings import ModelSettings

__all__ = ["Answer", "Endpoint", "Model", "ModelSettings", "ToolRequest", "check"]
