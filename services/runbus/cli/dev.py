"""`runbus dev`: keeps a private stack running, and its host on the latest code."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import cache_from_source
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from runbus.cli import terminal
from runbus.cli.flags import with_settings
from runbus.cli.local import DEMO_APP, Child, Entry, Local, kept_secret, local
from runbus.cli.terminal import Style, note, show
from runbus.errors import ConfigError, RunbusError
from runbus.models.settings import ModelSettings
from runbus.runtime.settings import invalid, read_file, variable_for

MODEL_VARIABLE = "RUNBUS_DEV_MODEL"
_CREDENTIALS = ("auth", "jwt_secret", "jwks_url", "api_keys", "guests")
_ROUTINE = ("service.listening", "service.ready", "service.stopping", "service.stopped", "broker.connected")
_LEVELS: dict[str, Style] = {"debug": "dim", "info": None, "warning": "yellow", "error": "red"}
_SOURCES = (".py", ".toml", ".md", ".yaml", ".yml")


@with_settings(None, export=ModelSettings)
async def dev(
    app: str | None = None,
    /,
    *,
    port: Annotated[int | None, Parameter(help="The HTTP port; 0 takes any. Default: 8080. [RUNBUS_PORT]")] = None,
    nats_port: Annotated[int, Parameter(help="The private broker's port; 0 takes any.")] = 4222,
    data_dir: Annotated[Path, Parameter(help="Where threads and runs are kept between starts.")] = Path(".runbus"),
    model: Annotated[str | None, Parameter(help="Add an agent `assistant` on this provider:name.")] = None,
) -> None:
    """Run a broker and all services on this machine, with APP's agents or else the demo ones.

    APP is `module:attribute` or `path/to/file.py`. Its host starts again whenever you save a file beside it.
    """
    if port is None and not (port_text := str(_configured("port", 8080))).isdecimal():
        raise invalid("port", f"{port_text!r} is not a port.")
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, task.cancel)
    hear = partial(_show_entry, str(_configured("log_level", "info")).lower())
    with suppress(asyncio.CancelledError):
        async with local(data_dir, int(port_text) if port is None else port, nats_port, os.environ, hear) as stack:
            stack.environment |= _defaults(data_dir) | {MODEL_VARIABLE: model or ""}
            await _Supervisor(stack, app, bool(model)).run()


@dataclass
class _Supervisor:
    stack: Local
    app: str | None
    has_model: bool

    async def run(self) -> None:
        stack, edited = self.stack, asyncio.Event()
        apps = [self.app or DEMO_APP, *(["runbus.cli.model_app:app"] if self.has_model else [])]
        starters: list[Callable[[], Awaitable[Child]]] = [
            stack.broker,
            *(partial(stack.service, name) for name in ("verifier", "delivery")),
            *(partial(stack.service, "host", app) for app in apps),
        ]
        async with asyncio.TaskGroup() as group:
            children = [await start() for start in starters]
            if self.app:
                group.create_task(_watch(self.app, stack.directory, edited))
            await asyncio.gather(*map(_require, children))
            agents = [name for child in children for name in (child.facts or {}).get("agents", [])]
            self._announce(agents)
            for child, start in zip(children, starters, strict=True):
                is_users = child is children[3] and self.app
                group.create_task(self._keep(child, start, edited if is_users else None))
            await self._forget_others(agents)

    async def _keep(self, child: Child, start: Callable[[], Awaitable[Child]], edited: asyncio.Event | None) -> None:
        """Start a child again when it dies, or when its code is `edited`."""
        while True:
            edit = asyncio.create_task((edited or asyncio.Event()).wait())
            await asyncio.wait([edit, child.ended] if child.facts else [edit], return_when=asyncio.FIRST_COMPLETED)
            if not edit.cancel() and edited:
                edited.clear()
            else:
                note(f"The {child.name} stopped. Starting it again.", "yellow")
            await child.stop()
            child = await start()
            if not edited:
                await _require(child)
            elif await child.started() and child.facts:
                show(f"Reloaded. Agents: {', '.join(child.facts['agents'])}", "green")
                await self._forget_others(child.facts["agents"])
            else:
                note("The app did not load. Runs wait until you save a version that does.", "yellow")

    def _announce(self, agents: list[str]) -> None:
        stack = self.stack
        flag = "" if stack.nats_url.endswith(":4222") else f" --nats-url {stack.nats_url}"
        first = agents[-1 if self.has_model else 0]
        lines = {
            "playground": f"{stack.url}/",
            "AG-UI": f"{stack.url}/api/v1/agents/{first}",
            "NATS": stack.nats_url,
            "agents": ", ".join(agents),
            "data": stack.directory,
            "try": f'runbus run {first} "Hello"{flag}',
        }
        details = "".join(f"\n  {label:<12}{value}" for label, value in lines.items())
        terminal.write(sys.stdout, ("runbus is ready. Ctrl+C stops it.", "green"), (details, None))

    async def _forget_others(self, agents: list[str]) -> None:
        """An agent that was renamed, or came from another app, would stay listed and its runs would wait."""
        from runbus.broker.settings import NatsSettings  # only now, so that start-up does not wait for these
        from runbus.cli.agents import live_hosts
        from runbus.cli.connecting import broker_for

        with suppress(RunbusError):
            async with broker_for(NatsSettings.load({"nats_url": self.stack.nats_url})) as broker:
                others = {name: options for name, options in broker.registry.agents.items() if name not in agents}
                for name in others.keys() - await live_hosts(broker) if others else ():
                    await broker.registry.register(name, others[name], removed=True)


async def _require(child: Child) -> None:
    if not await child.started():
        raise ConfigError(f"The {child.name} did not start. Its reason is above.")


async def _watch(app: str, data_dir: Path, edited: asyncio.Event) -> None:
    import watchfiles

    source = Path(app.partition(":")[0])
    root = source.resolve().parent if source.suffix.lower() == ".py" and source.exists() else Path.cwd()
    is_ordinary = watchfiles.DefaultFilter(ignore_paths=[f"{data_dir}{os.sep}"])

    def is_source(change: watchfiles.Change, path: str) -> bool:
        return path.lower().endswith(_SOURCES) and is_ordinary(change, path)

    async for changes in watchfiles.awatch(root, watch_filter=is_source, ignore_permission_denied=True):
        for _, path in changes:
            if Path(path).name == "runbus.toml":
                note("Only the host reads runbus.toml again. For the rest, restart `runbus dev`.", "yellow")
            with suppress(OSError):  # Python would trust it after a second edit of the same size in the same second
                Path(cache_from_source(path)).unlink()
        edited.set()


def _configured(name: str, default: Any = None) -> Any:
    return os.environ.get(variable_for(name), "").strip() or read_file().get(name, default)


def _defaults(data_dir: Path) -> dict[str, str]:
    """What differs from production, where the user has not said otherwise."""
    wanted = {"secret_key": kept_secret(data_dir), "drain": "1", "delivery_drain": "0.1"}
    if all(str(_configured(name) or "").lower() in ("", "0", "false") for name in _CREDENTIALS):
        wanted["auth"] = "none"
    chosen = {name: value for name, value in wanted.items() if _configured(name) is None}
    if str(_configured("log_level")).lower() in ("warning", "error"):
        chosen["log_level"] = "info"  # we need to hear that a service is ready; `_show_entry` leaves out the rest
    return {variable_for(name): value for name, value in chosen.items()}


def _show_entry(threshold: str, source: str, entry: Entry) -> None:
    prefix: tuple[str, Style] = (f"{time.strftime('%H:%M:%S')} {source:<8} ", "dim")
    if "event" not in entry:
        return terminal.write(sys.stderr, prefix, (entry["text"], None))
    levels, level = list(_LEVELS), entry["level"]
    is_minor = level in levels and threshold in levels and levels.index(level) < levels.index(threshold)
    if is_minor or entry["event"] in _ROUTINE:
        return None
    facts = {
        name: str(value) for name, value in entry.items() if name not in ("event", "level", "service", "timestamp")
    }
    short = "".join(f" {name}={value}" for name, value in facts.items() if "\n" not in value)
    long = "".join(f"\n{value.rstrip()}" for value in facts.values() if "\n" in value)
    terminal.write(sys.stderr, prefix, (str(entry["event"]), _LEVELS.get(level, "red")), (short, "dim"), (long, None))
