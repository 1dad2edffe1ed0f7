"""Calls a step's function, and reads its result back as the type that the function declares."""

import functools
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from runbus.errors import SerializationError
from runbus.lifecycle.keys import derive_id
from runbus.protocol import encode
from runbus.protocol.encoding import pydantic_value
from runbus.runtime.threads import call_anywhere


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def _plain(self) -> Any:
        """The function itself, behind any partial, decorator or object."""
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__

    @functools.cached_property
    def decoder(self) -> "msgspec.json.Decoder[Any]":
        """Ask for this before the call, so that a type which cannot be stored is refused before any side effect."""
        plain = self._plain
        returns = plain if inspect.isclass(plain) else getattr(plain, "__annotations__", {}).get("return", Any)
        try:
            if isinstance(returns, str) or typing.get_args(returns):
                holder = type("Returns", (), {"__annotations__": {"return": returns}})
                returns = typing.get_type_hints(holder, plain.__globals__, _enclosed(plain))["return"]
            return msgspec.json.Decoder(returns, dec_hook=pydantic_value)
        except (NameError, TypeError) as error:
            raise SerializationError(f"A step cannot store the return type of {plain.__name__}: {error}.") from error

    def fingerprint(self) -> str:
        """Stands for those arguments that are data."""
        parts = []
        for value in (*self.args, *self.kwargs.values()):
            with suppress(SerializationError):
                parts.append(encode(value))
        return derive_id(*parts)[:12]

    async def make(self, key: str) -> Any:
        code, kwargs = getattr(self._plain, "__code__", None), self.kwargs
        if code and "idempotency_key" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            kwargs = {"idempotency_key": key} | kwargs
        bound = functools.partial(self.function, *self.args, **kwargs)
        return await call_anywhere(bound, is_async=inspect.iscoroutinefunction(self._plain))

    def read(self, result: bytes) -> Any:
        """The first attempt gets its result from JSON too, so that no attempt sees what another could not."""
        try:
            return self.decoder.decode(result)
        except (msgspec.ValidationError, TypeError) as error:
            raise SerializationError(f"A step's result does not fit its return type: {error}.") from error


def _enclosed(function: Any) -> dict[str, Any]:
    """The local names that a nested function uses, which its annotation may be one of."""
    names = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names
