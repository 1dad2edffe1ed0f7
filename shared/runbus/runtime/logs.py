"""Structured logs on standard error: JSON lines, or readable lines in a terminal."""

import logging
import re
import sys
from typing import Literal

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from runbus.runtime.secrets import redact

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["auto", "json", "text"]

log: FilteringBoundLogger = structlog.get_logger()

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(service: str, level: Level = "info", style: Format = "auto") -> None:
    """Send our logs, and those of libraries and agents that use `logging`, through one redacting renderer."""
    readable = style == "text" or (style == "auto" and sys.stderr.isatty())

    def clean(_: WrappedLogger, __: str, entry: EventDict) -> EventDict:
        return {"service": service} | {name: _clean(value) for name, value in entry.items()}

    steps: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
        structlog.processors.format_exc_info,
        clean,
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback)
        if readable
        else structlog.processors.JSONRenderer(),
    ]
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=steps,
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    formatter = structlog.stdlib.ProcessorFormatter
    handler.setFormatter(formatter(processors=[formatter.remove_processors_meta, *steps]))
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)


def _clean(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {str(name): _clean(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_clean(item) for item in value]
    return _CONTROL.sub("\ufffd", redact(str(value)))
