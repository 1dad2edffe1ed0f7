"""Tool workers: their sockets, and the profiles that they and backends set."""
