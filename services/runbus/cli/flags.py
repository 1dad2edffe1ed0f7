"""Turns a `Settings` class into a command's flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter

from runbus.runtime.settings import Settings, variable_for

S = TypeVar("S", bound=Settings)


def with_settings(kind: type[S]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's `settings` parameter becomes one flag for each setting, and is passed to it loaded."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        flags = []
        for declared in fields(kind):
            default = declared.metadata["default"]
            shown = (
                ""
                if default in ("", ())
                else f" Default: {','.join(default) if isinstance(default, tuple) else default}."
            )
            text = f"{declared.metadata['help']}{shown} [{variable_for(declared.name)}]"
            given: Any = bool | None if isinstance(default, bool) else str | None
            annotation = Annotated[given, Parameter(help=text, group="Settings")]
            flags.append(
                inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )

        def run(*args: Any, **kwargs: Any) -> None:
            settings = kind.load({flag.name: kwargs.pop(flag.name, None) for flag in flags})
            command(*args, settings=settings, **kwargs)

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return run

    return decorate
