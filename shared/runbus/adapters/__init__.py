"""Hosts the agent that you already have. Import from `pydantic_ai`, `langgraph` or `remote` below this package."""
