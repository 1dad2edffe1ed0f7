"""Writes docs/errors.md from the catalogue and docs/settings.md from the settings:  make docs"""

from dataclasses import fields
from pathlib import Path

from runbus.cli.known_settings import settings_classes
from runbus.errors import CATALOGUE, class_for

DOCS = Path(__file__).parents[1] / "docs"

ERRORS = """\
# Errors

<!-- Written by `make docs` from shared/runbus/errors/catalogue.py. -->

A failed run ends in this event. A [refused request](http.md#refusals) has the same members in one object.

```json
{"type": "RUN_ERROR", "code": "RATE_LIMIT", "message": "The model is busy. Try again in 20 seconds.",
 "metadata": {"runbus": {"kind": "rate_limit", "retryable": true, "retryAfterSeconds": 20, "action": "wait",
                         "details": {}}}}
```

Codes are stable and messages are not. `retryable` says that a program may try again unchanged, under a new run id.
`action` is what to offer a person: `retry`, `wait`, `open_settings`, `shorten`, `sign_in` or `none`. Where the run has
a trace, `traceId` names it. The list is open: an agent may raise a code of its own, which metrics count as `OTHER`.

In Python each is a `runbus.errors.RunbusError` with `code`, `kind`, `retryable`, `retry_after_seconds`, `details`,
`is_cancelled` and `is_disconnected`, and the client raises the class that the server did.
"""

SETTINGS_INTRO = """\
# Settings

<!-- Written by `make docs` from the Settings classes. -->

Each setting is a flag of its service (`--max-runs`), a variable (`RUNBUS_MAX_RUNS`) and a key in `runbus.toml`
(`max_runs`), and the first of these that is given counts. The file is read from the working directory, or from where
`RUNBUS_CONFIG` says. In a flag or variable, a list has commas between its items and a table is JSON. Sizes take a
binary unit, as in `16MiB`. A bad value stops the service with `CONFIG` and the setting's name. Traces
use the standard `OTEL_*` variables.
"""


def errors_page():
    lines, kind = [ERRORS], None
    for entry in CATALOGUE.values():
        if entry.kind != kind:
            kind = entry.kind
            classes = dict.fromkeys(class_for(each.code).__name__ for each in CATALOGUE.values() if each.kind == kind)
            lines.append(f"\n## {kind}\n\n{', '.join(f'`{name}`' for name in classes)}\n\n")
            lines.append("| code | HTTP | retryable | action | message | the operator's fix |\n" + "| --- " * 6 + "|\n")
        cells = entry.http_status, "yes" if entry.retryable else "no", entry.action, entry.message, entry.fix
        lines.append(f"| `{entry.code}` | {' | '.join(map(str, cells))} |\n")
    return "".join(lines)


def shown(name, default):
    if name.endswith("_bytes") or "_bytes_" in name:
        unit, size = next(
            (unit, size) for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("", 1)) if default % size == 0
        )
        return f"{default // size}{unit}"
    if isinstance(default, bool):
        return str(default).lower()
    return (
        f"{default:g}"
        if isinstance(default, float)
        else ",".join(default)
        if isinstance(default, tuple | dict)
        else default
    )


def settings_page():
    readers, declared = {}, {}
    for reader, kind in settings_classes().items():
        for each in fields(kind):
            readers.setdefault(each.name, []).append(reader)
            declared[each.name] = each.metadata
    lines = [SETTINGS_INTRO]
    for group in sorted({tuple(each) for each in readers.values()}, key=lambda each: (-len(each), each)):
        lines.append(f"\n## Read by {', '.join(group)}\n\n| setting | default | meaning |\n| --- | --- | --- |\n")
        for name in (name for name in declared if tuple(readers[name]) == group):
            default = shown(name, declared[name]["default"])
            lines.append(f"| `{name}` | {f'`{default}`' if default != '' else ''} | {declared[name]['help']} |\n")
    return "".join(lines)


PAGES = {DOCS / "errors.md": errors_page, DOCS / "settings.md": settings_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
