from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from runbus.runtime.settings import Seconds, SecondsOrZero, Settings, setting

UserKeys = Literal["off", "allowed", "required"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    model_retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = setting(
        5, "Times that a failed call is tried again on each model of a chain. Each one makes the reader wait."
    )
    model_retry_delay: SecondsOrZero = setting(1.0, "Seconds before the first retry. It doubles each time, up to 30.")
    model_stall_timeout: Seconds = setting(
        60.0, "Seconds of silence in the middle of an answer before it counts as failed. Too low repeats slow answers."
    )
    model_output_timeout: Seconds = setting(
        300.0, "Seconds to wait for the first or next output, keep-alives aside. Models that think unseen need minutes."
    )
    user_keys: UserKeys = setting("off", "Whether users bring their own model key: off, allowed or required.")
    require_llm_key: bool = setting(False, "Under `runbus dev`, fail without a model key instead of using the mock.")
