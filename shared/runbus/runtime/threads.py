"""Calls a user's function, whether it is async or blocks."""

import inspect
from collections.abc import Callable
from typing import Any

import anyio


async def call_anywhere(call: Callable[[], Any], *, is_async: bool = False) -> Any:
    """A plain function gets a thread, with a limiter of its own so that slow ones keep no other waiting."""
    if is_async or inspect.iscoroutinefunction(call):
        return await call()
    value = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return await value if inspect.isawaitable(value) else value
