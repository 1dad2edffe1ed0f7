import sys

from cyclopts import App

from runbus.errors import RunbusError

app = App(name="runbus", help="Host AI-agent runs on NATS.")
for name in ("host", "verifier", "delivery"):
    app.command(f"runbus.cli.{name}:{name}", name=name)


def main() -> None:
    try:
        app()
    except RunbusError as error:
        sys.exit(f"{error.code}: {error.message}")
