"""`@tool` makes a typed function into something that a model can be given."""

import asyncio
import functools
import inspect
import secrets
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec

from runbus.errors import AgentError, ConfigError, PermissionDeniedError, SerializationError
from runbus.protocol import JsonObject
from runbus.runtime.logs import log
from runbus.runtime.threads import call_anywhere
from runbus.tools.outcome import Outcome, ToolError, failed, succeeded
from runbus.tools.signature import Signature
from runbus.tools.spec import Approver, Safety, ToolContext, ToolSpec

P = ParamSpec("P")
R = TypeVar("R")


class Tool(Generic[P, R]):
    """It can still be called as the plain function that it was."""

    def __init__(self, function: Callable[P, R], declared: JsonObject) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        try:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError("it must return its result, not yield it")
            self._signature = Signature(function)
            self.spec = msgspec.convert(declared | {"parameters": self._signature.schema}, ToolSpec)
        except (TypeError, NameError, ValueError) as error:
            raise ConfigError(f"The tool {declared['name']!r} cannot be used: {error}.") from None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    async def invoke(self, arguments: JsonObject, context: ToolContext) -> Outcome:
        """One try, within the tool's timeout. It passes no gate, and a failure is returned, not raised."""
        try:
            values = self._signature.bind(arguments, context)
        except msgspec.ValidationError as error:
            return failed("INVALID_MESSAGE", f"The arguments are not valid: {error}.")
        try:
            async with asyncio.timeout(self.spec.timeout_seconds):
                return await self._perform(values)
        except TimeoutError:
            return failed("TOOL_TIMEOUT")

    async def _perform(self, values: dict[str, Any]) -> Outcome:
        try:
            result = await call_anywhere(functools.partial(self._function, **values))
        except (ToolError, AgentError, PermissionDeniedError) as error:
            return failed(error.code, error.message, retryable=error.retryable)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            return self._crashed("The tool failed.", error)
        try:
            return succeeded(result)
        except SerializationError as error:
            return self._crashed("The tool ran to its end, but its result is not JSON.", error)

    def _crashed(self, message: str, error: BaseException) -> Outcome:
        reference = secrets.token_hex(5)
        log.error("tool.crashed", tool=self.spec.name, reference=reference, exc_info=error)
        return failed("HANDLER_ERROR", f"{message} Reference: {reference}.")


def tool(
    *bare: Any,
    safety: Safety | None = None,
    idempotent: bool = False,
    timeout: float = 30.0,
    approver: Approver = "user",
    name: str | None = None,
    description: str | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]:
    """`safety` is required: `read` runs, `write` needs approval, and `destructive` never runs."""
    if bare or safety is None:
        raise ConfigError('A tool must state its safety: @tool(safety="read"), "write" or "destructive".')

    def declare(function: Callable[P, R]) -> Tool[P, R]:
        words = {"name": name or function.__name__, "description": description or inspect.getdoc(function) or ""}
        terms = {"safety": safety, "idempotent": idempotent, "timeoutSeconds": timeout, "approver": approver}
        return Tool(function, words | terms)

    return declare


def by_name(tools: Iterable[Tool[..., Any]]) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for each in tools:
        if not isinstance(each, Tool):
            raise ConfigError(f"{getattr(each, '__name__', each)!r} is not a tool. Put @tool(safety=...) on it.")
        if named.setdefault(each.spec.name, each) is not each:
            raise ConfigError(f"There are two tools named {each.spec.name!r}.")
    return named
