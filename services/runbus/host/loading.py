"""Finds the app that `runbus host APP` names."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from runbus.agents import App
from runbus.errors import ConfigError
from runbus.runtime.secrets import redact


def load_app(target: str) -> App:
    """`target` is `module:attribute` or `path/to/file.py`, where the attribute is `app` unless it is named."""
    source, _, attribute = target.partition(":")
    try:
        module = _import_file(Path(source)) if source.lower().endswith(".py") else _import_module(source)
    except ConfigError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[2:] if "importlib" not in frame.filename]
        trace = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
        raise ConfigError(redact(f"Cannot load {source}:\n{trace.rstrip()}")) from error
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        raise ConfigError(f"{source} has no runbus App named `{attribute or 'app'}`. Write `app = App()`.")
    if not app.agents:
        raise ConfigError(f'The app in {source} has no agents. Add one with @app.agent("name").')
    return app


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = "runbus_app" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise ConfigError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
