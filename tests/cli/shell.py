"""Runs commands: in this process where that is enough, and as real ones for signals and terminals."""

import json
import os
import pty
import select
import subprocess
import sys
from dataclasses import dataclass

from runbus.cli.main import main
from tests.stack import free_port, wait_until
from tests.stack.processes import Process, nats_server

COMMAND = [sys.executable, "-m", "runbus.cli"]


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Terminal:
    def __init__(self, arguments):
        self._screen, device = pty.openpty()
        self.process = subprocess.Popen([*COMMAND, *arguments], stdin=device, stdout=device, stderr=device)
        self._device, self.shown, self._read_to = device, b"", 0

    def expect(self, text):
        def is_shown():
            while select.select([self._screen], [], [], 0)[0]:
                self.shown += os.read(self._screen, 65536)
            return text.encode() in self.shown[self._read_to :]

        try:
            wait_until(is_shown, 60, repr(text))
        finally:
            print(self.shown[self._read_to :])
        self._read_to = self.shown.index(text.encode(), self._read_to) + len(text)

    def answer(self, prompt, line):
        self.expect(prompt)
        os.write(self._screen, f"{line}\n".encode())

    def kill(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        os.close(self._device)


class Shell:
    KEY = "a-backend-key-for-the-tests"
    SECRET = "a-signing-secret-that-is-long-enough-for-hs256"

    def __init__(self, directory, capsys, monkeypatch):
        self._directory, self._capsys, self._monkeypatch, self._started = directory, capsys, monkeypatch, []
        monkeypatch.chdir(directory)
        for name in [name for name in os.environ if name.startswith("RUNBUS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("NATS_SERVER", nats_server())
        monkeypatch.setenv("RUNBUS_NATS_URL", f"nats://127.0.0.1:{free_port()}")  # never a broker of the developer's

    def __call__(self, *arguments):
        self._monkeypatch.setattr(sys, "argv", ["runbus", *map(str, arguments)])
        self._capsys.readouterr()
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        return Done(code or 0, *self._capsys.readouterr())

    def spawn(self, *arguments):
        log = self._directory / f"command{len(self._started)}.log"
        self._started.append(Process([*COMMAND, *map(str, arguments)], log))
        return self._started[-1]

    def in_terminal(self, *arguments):
        self._started.append(Terminal(map(str, arguments)))
        return self._started[-1]

    def close(self):
        for process in self._started:
            process.kill()


def wait_for_output(process, text):
    def is_there():
        alive, found = process.alive, text in process.output()
        assert found or alive, process.output()
        return found

    wait_until(is_there, 60, repr(text))
