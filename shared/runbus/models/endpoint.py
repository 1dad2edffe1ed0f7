"""The providers that we know by name, and one model at one of them."""

import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from runbus.errors import ConfigError
from runbus.runtime import secrets


@dataclass(frozen=True, slots=True)
class Provider:
    key_variables: tuple[str, ...]
    url_variable: str
    default_url: str
    context_window: int = 128_000
    needs_key: bool = True
    api_path: str = ""
    """Added to an address that is only a host."""


def _own_server(prefix: str, port: int, context_window: int = 128_000) -> Provider:
    return Provider(
        (f"{prefix}_API_KEY",), f"{prefix}_BASE_URL", f"http://127.0.0.1:{port}", context_window, False, "/v1"
    )


PROVIDERS = {
    "openai": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1"),
    "anthropic": Provider(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com", 200_000),
    "azure": Provider(("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT", "", api_path="/openai/v1"),
    "gemini": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        1_000_000,
    ),
    "groq": Provider(("GROQ_API_KEY",), "GROQ_BASE_URL", "https://api.groq.com", api_path="/openai/v1"),
    "mistral": Provider(("MISTRAL_API_KEY",), "MISTRAL_BASE_URL", "https://api.mistral.ai", api_path="/v1"),
    "deepseek": Provider(("DEEPSEEK_API_KEY",), "DEEPSEEK_BASE_URL", "https://api.deepseek.com"),
    "openrouter": Provider(("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1"),
    # Ollama cuts a long prompt silently instead of refusing it, so its smallest default window is assumed.
    "ollama": _own_server("OLLAMA", 11434, context_window=4096),
    "vllm": _own_server("VLLM", 8000),
    "llamacpp": _own_server("LLAMACPP", 8080),
}


def is_sendable_key(key: str) -> bool:
    """Whether a header can hold it. An HTTP client that refuses a header quotes it in the exception."""
    return re.fullmatch(r"[!-~]{1,8192}", key) is not None


@dataclass(frozen=True, eq=False)
class Endpoint:
    """One model at one provider. What is left out comes from the provider's usual variables."""

    name: str
    """`provider:model`"""
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    context_window: int | None = None
    max_tokens: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """More members for the request's body, such as `temperature` or `thinking`."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.model:
            raise ConfigError(f'Name the model as "provider:model", not {self.name!r}.')
        if self.provider not in PROVIDERS:
            raise ConfigError(f"There is no provider {self.provider!r}. Use one of: {', '.join(PROVIDERS)}.")
        for setting in ("context_window", "max_tokens"):
            value = getattr(self, setting)
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"`{setting}` of {self.name} must be a whole number above 0, not {value!r}.")
        if (self.max_tokens or 0) >= self.window:
            raise ConfigError(f"`max_tokens` of {self.name} must be below its `context_window`, {self.window}.")

    @property
    def provider(self) -> str:
        return self.name.partition(":")[0].strip().lower().replace(".", "")

    @property
    def model(self) -> str:
        return self.name.partition(":")[2].strip()

    @property
    def window(self) -> int:
        return self.context_window or PROVIDERS[self.provider].context_window

    @property
    def key_variable(self) -> str:
        return PROVIDERS[self.provider].key_variables[0]

    def url(self) -> str:
        provider = PROVIDERS[self.provider]
        url = (self.base_url or os.environ.get(provider.url_variable) or provider.default_url).strip().rstrip("/")
        if not re.fullmatch(r"https?://(?:[^\s/@]+@)?(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/\S*)?", url, re.I):
            raise ConfigError(f"Set {provider.url_variable} to an http:// or https:// address for {self.name}.")
        return url if urlsplit(url).path else url + provider.api_path

    def operator_key(self) -> str | None:
        """The operator's key, a stand-in where the provider needs none, or None when it is missing."""
        provider = PROVIDERS[self.provider]
        given = ((key or "").strip() for key in (self.api_key, *map(os.environ.get, provider.key_variables)))
        key = next(filter(None, given), None)
        if key is None:
            return None if provider.needs_key else "no-key-needed"
        if not is_sendable_key(key):
            raise ConfigError(f"{self.key_variable} holds a space or a character that no key has.")
        secrets.remember(key, passing=True)
        return key
