"""Works through many items, a bounded number at a time."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def for_each(
    items: AsyncIterable[T] | Iterable[T], work: Callable[[T], Coroutine[Any, Any, None]], most: int = 64
) -> None:
    """Work begins in the order of `items`. The first failure stops it all."""
    room = asyncio.Semaphore(most)
    async with asyncio.TaskGroup() as group:
        async for item in items if isinstance(items, AsyncIterable) else _each(items):
            await room.acquire()
            group.create_task(work(item)).add_done_callback(lambda _: room.release())


async def _each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
