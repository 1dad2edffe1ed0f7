"""A model with instructions, as an agent."""

from collections.abc import Sequence
from typing import Any, ClassVar

from runbus.agents import Run
from runbus.models import Endpoint, Model
from runbus.models.settings import UserKeys


class Assistant:
    defaults: ClassVar[dict[str, Any]] = {"resumable": True}

    def __init__(
        self,
        model: str | Endpoint,
        *,
        instructions: str = "",
        fallbacks: Sequence[str | Endpoint] = (),
        retries: int | None = None,
        user_keys: UserKeys | None = None,
    ) -> None:
        self.model = Model(model, fallbacks=fallbacks, retries=retries, user_keys=user_keys)
        self._instructions = instructions

    async def __call__(self, run: Run) -> None:
        await run.step("model", self.model.stream, run, instructions=self._instructions, idempotent=True)
