"""What is known about a tool wherever it runs, and what it is told about a call."""

import secrets
from typing import Annotated, Any, Literal

import jsonschema
import msgspec

from runbus.protocol import JsonObject

Safety = Literal["read", "write", "destructive"]
Approver = Literal["user", "backend"]
ToolName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
"""What every provider takes as a function's name. It is also safe as a word of a subject."""


class ToolSpec(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    name: ToolName
    safety: Safety
    description: str = ""
    parameters: JsonObject = msgspec.field(default_factory=lambda: {"type": "object", "properties": {}})
    idempotent: bool = False
    """Whether a second call with the same idempotency key has no second effect."""
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=86400)] = 30.0
    approver: Approver = "user"

    @property
    def may_repeat(self) -> bool:
        return self.safety == "read" or self.idempotent

    @property
    def terms(self) -> tuple[Safety, bool, Approver]:
        """What a decision to run it, or to run it again, rests on."""
        return self.safety, self.idempotent, self.approver

    def for_model(self) -> JsonObject:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def check_schema(self) -> None:
        """Raises ValueError unless `parameters` is the JSON Schema of an object."""
        try:
            jsonschema.Draft202012Validator.check_schema(self.parameters)
        except jsonschema.SchemaError as error:
            raise ValueError(f"The parameters of {self.name} are not a JSON Schema: {error.message[:200]}") from None
        if self.parameters.get("type") != "object":
            raise ValueError(f'The parameters of {self.name} must have "type": "object"')


class ToolContext(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Who a call is for. All of it comes from the server, and none from the model."""

    owner: str
    caller: str = "backend"
    """`user`, `guest` or `backend`."""
    claims: dict[str, Any] = {}
    idempotency_key: str = msgspec.field(default_factory=secrets.token_hex)
    """The same on every try of one call, on whichever host."""
    agent: str = ""
    thread_id: str = ""
    run_id: str = ""
    state: str | None = None
    """The owner's lifecycle state."""
    profile: JsonObject = {}
    """What guards have asked for and backends have saved."""
    deps: Any = None
    """What the app's lifespan gave or, in a worker, the worker's `deps`."""
