import asyncio
import datetime
import enum
import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest
from msgspec import Meta

from runbus.errors import ConfigError, PermissionDeniedError
from runbus.tools import ToolContext, ToolError, tool

ANA = ToolContext(owner="ana")


class Size(enum.Enum):
    SMALL = "small"


@dataclass
class Line:
    size: Size


class Street(pydantic.BaseModel):
    name: str


class Address(pydantic.BaseModel):
    street: Street


@dataclass
class Tree:
    children: "list[Tree]"


async def test_a_signature_gives_the_schema_and_arguments_arrive_as_their_types():
    @tool(safety="write")
    async def order(
        ctx: ToolContext,
        lines: list[Line],
        to: Address,
        day: Annotated[datetime.date, "When it should arrive."],
        count: Annotated[int, Meta(ge=1)] = 1,
        speed: Literal["slow", "fast"] | None = None,
    ):
        """Place an order."""
        return [ctx.owner, lines[0].size.name, to.street.name, day.year, count]

    schema = order.spec.parameters
    order.spec.check_schema()
    assert (order.spec.name, order.spec.description) == ("order", "Place an order.")
    assert list(schema["properties"]) == ["lines", "to", "day", "count", "speed"]
    assert schema["required"] == ["lines", "to", "day"]
    assert schema["properties"]["day"]["description"] == "When it should arrive."
    assert "$ref" not in str(schema)
    arguments = {"lines": [{"size": "small"}], "to": {"street": {"name": "High"}}, "day": "2030-01-02", "count": 2.0}
    assert (await order.invoke(arguments, ANA)).result == ["ana", "SMALL", "High", 2030, 2]
    assert (await order.invoke(arguments | {"ctx": {"owner": "bo"}}, ANA)).code == "INVALID_MESSAGE"
    assert (await order.invoke(arguments | {"to": {}}, ANA)).code == "INVALID_MESSAGE"


async def test_pydantics_limits_hold_and_a_default_of_none_needs_no_optional_type():
    @tool(safety="write")
    def pay(cents: Annotated[int, pydantic.Field(gt=0, description="How much.")], note: str = None):  # noqa: RUF013
        return note

    expected = {"type": "integer", "exclusiveMinimum": 0, "description": "How much."}
    assert pay.spec.parameters["properties"]["cents"] == expected
    assert (await pay.invoke({"cents": 1, "note": None}, ANA)).ok


def checked(x: Annotated[int, pydantic.AfterValidator(abs)]): ...
def untyped(x): ...
def variadic(*x: int): ...
def recursive(x: Tree): ...
def opaque(x: threading.Thread): ...
def yielding():
    yield


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: tool(untyped), "safety"),
        (lambda: tool(), "safety"),
        (lambda: tool(safety="safe")(lambda: 1), "cannot be used"),
        (lambda: tool(safety="read", name="a.b")(lambda: 1), "name"),
        (lambda: tool(safety="read", name="a", timeout=0)(lambda: 1), "timeout"),
        (lambda: tool(safety="read")(untyped), "`x` needs a type"),
        (lambda: tool(safety="read")(checked), "cannot be put in a schema"),
        (lambda: tool(safety="read")(variadic), "by name"),
        (lambda: tool(safety="read")(recursive), "contains itself"),
        (lambda: tool(safety="read")(opaque), "Thread"),
        (lambda: tool(safety="read")(yielding), "yield"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_it_is_declared(declare, words):
    with pytest.raises(ConfigError, match=words):
        declare()


async def test_a_plain_function_runs_in_a_thread_and_stays_callable():
    @tool(safety="read")
    def where() -> int:
        return threading.get_ident()

    assert (await where.invoke({}, ANA)).result != where() == threading.get_ident()


async def test_an_async_function_under_a_plain_decorator_is_awaited():
    async def double(n: int):
        return 2 * n

    wrapped = functools.wraps(double)(lambda **arguments: double(**arguments))
    assert (await tool(safety="read")(wrapped).invoke({"n": 2}, ANA)).result == 4


@pytest.mark.parametrize(
    ("raised", "code", "is_shown"),
    [
        (ToolError("s3cret"), "HANDLER_ERROR", True),
        (ToolError("s3cret", code="MY_OWN"), "HANDLER_ERROR", True),
        (PermissionDeniedError("s3cret"), "PERMISSION_DENIED", True),
        (ValueError("s3cret"), "HANDLER_ERROR", False),
        (ConfigError("s3cret"), "HANDLER_ERROR", False),
        (TimeoutError("s3cret"), "HANDLER_ERROR", False),
        (SystemExit("s3cret"), "HANDLER_ERROR", False),
        (asyncio.CancelledError("s3cret"), "HANDLER_ERROR", False),
    ],
)
async def test_only_a_message_that_was_meant_to_be_shown_is_passed_on(raised, code, is_shown):
    @tool(safety="read")
    async def fail():
        raise raised

    error = (await fail.invoke({}, ANA)).error
    assert (error.code, "s3cret" in error.message, error.retryable) == (code, is_shown, False)


async def test_a_slow_tool_times_out():
    @tool(safety="read", timeout=0.01)
    async def slow():
        await asyncio.Event().wait()

    error = (await slow.invoke({}, ANA)).error
    assert (error.code, error.retryable) == ("TOOL_TIMEOUT", True)


async def test_a_huge_result_is_cut_and_one_that_is_not_json_says_that_the_tool_ran():
    huge = await tool(safety="read", name="huge")(lambda: "é" * 2**20).invoke({}, ANA)
    assert (huge.ok, huge.truncated) == (True, True)
    assert len(huge.result) < 2**18
    odd = await tool(safety="read", name="odd")(lambda: object()).invoke({}, ANA)
    assert "ran to its end" in odd.error.message
