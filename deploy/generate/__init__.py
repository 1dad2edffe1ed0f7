"""Writes the chart's dashboards, alerts and values schema from runbus's own tables: `python -m deploy.generate`."""
