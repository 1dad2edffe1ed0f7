"""Decisions about runs and threads. Nothing here does I/O or reads a clock."""
