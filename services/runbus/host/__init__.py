"""Runs agent code and sends what it emits. It holds nothing that matters."""
