"""Admits requests, checks events, and is the only writer of the run log and of thread records."""
