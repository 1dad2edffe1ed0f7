"""Talks to the outside: HTTP, SSE, tool workers and outbound messages. It holds nothing that matters."""
