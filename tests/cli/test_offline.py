"""Commands that need no broker, and the mistakes that people make."""

import json
import random
import subprocess
import sys
import time

import pytest

from runbus.cli.known_settings import settings_classes
from runbus.cli.main import COMMANDS
from runbus.cli.terminal import as_json, harmless
from runbus.cli.times import moment_of, seconds_in
from runbus.errors import CATALOGUE

EVENTS = [
    {"type": "RUN_STARTED", "threadId": "t", "runId": "r"},
    {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "Hi"},
]


def modules_of(*arguments):
    script = (
        "import atexit, sys; from runbus.cli.main import main; atexit.register(lambda: print(*sys.modules)); main()"
    )
    return set(
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stdout.split()
    )


def test_a_command_imports_only_what_it_uses(offline):
    assert "runbus.cli.main" in (overview := modules_of("--help"))
    assert not {"cyclopts", "asyncio", "msgspec"} & overview
    assert "nats" in (status := modules_of("status", "t", "r", "--namespace", "BAD"))
    assert not {"uvicorn", "httpx2", "jwt", "openai"} & status


@pytest.mark.parametrize("name", [name for group in COMMANDS.values() for name in group])
def test_every_command_has_help(offline, name):
    assert f"  {name} " in offline("--help").out
    done = offline(name, "--help")
    assert done.code == 0
    assert f"runbus {name}" in done.out


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("stauts", 2, "Did you mean `runbus status`?"),
        ("status t", 2, "RUN"),
        ("run echo", 2, "Give the TEXT"),
        ("run echo Hi --props {", 2, "--props needs JSON"),
        ("run echo --from nowhere.jsonl", 2, "Cannot read nowhere.jsonl"),
        ("run echo Hi", 1, "cannot be reached"),
        ("run echo Hi --url example", 1, "must start with http"),
        ("cancel --agent echo", 2, "--agent NAME --all"),
        ("errors RATE_LIMT", 2, "The nearest is RATE_LIMIT"),
        ("check nowhere.sse", 2, "Cannot read nowhere.sse"),
        ("token ana", 1, "RUNBUS_JWT_SECRET"),
        ("token ana --jwt-secret short", 1, "at least 32"),
        (f"token guest:1 --jwt-secret {'s' * 32}", 2, "OWNER must be"),
        ("host nowhere.py", 1, "There is no file nowhere.py"),
    ],
)
def test_a_mistake_is_explained(offline, command, code, said):
    done = offline(*command.split())
    assert (done.code, done.out) == (code, "")
    assert said in done.err


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(EVENTS, indent=2),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, EVENTS)),
        "".join(f": hello\n\nid: 1\ndata: {json.dumps(event)}\n\n" for event in EVENTS),
    ],
)
def test_check_names_the_event_and_the_rule(offline, tmp_path, text):
    (tmp_path / "stream").write_text(text)
    done = offline("check", "stream", "--json")
    assert (done.code, done.json["valid"], done.json["index"], done.json["rule"]) == (1, False, 1, "not-open")


def test_check_names_the_line_that_is_not_json(offline, tmp_path):
    (tmp_path / "stream").write_text(f"{json.dumps(EVENTS[0])}\n{{oops")
    done = offline("check", "stream")
    assert done.code == 1
    assert "Line 2" in done.out


def test_error_codes_are_explained(offline):
    assert CATALOGUE["HOST_LOST"].fix in offline("errors", "host_lost").out
    assert [each["code"] for each in offline("errors", "--codes", "--json").json] == list(CATALOGUE)


def test_an_unknown_key_in_the_file_names_the_nearest_setting(offline, tmp_path):
    file = tmp_path / "runbus.toml"
    file.write_text("lease = 5\nmodel_retries = 1\nPort = 1\nmax-runs = 2\n")
    assert offline("errors", "CONFIG").code == 0
    file.write_text("lease = 5\ndisconect_grace = 1\n")
    assert "unknown key `disconect_grace`. The nearest is `disconnect_grace`" in offline("verifier").err
    file.write_text("[runbus]\nlease = 5\n")
    assert "top of the file" in offline("verifier").err


def test_every_declared_setting_is_in_the_list_of_classes():
    script = """
import importlib, pathlib, runbus, runbus.runtime.settings as settings
for root in map(pathlib.Path, runbus.__path__):
    for path in root.rglob("*.py"):
        if "= setting(" in path.read_text():
            module = importlib.import_module(".".join(("runbus", *path.relative_to(root).with_suffix("").parts)))
            for kind in vars(module).values():
                if isinstance(kind, type) and issubclass(kind, settings.Settings):
                    print(*kind.__dataclass_fields__)
"""
    declared = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert declared == {name for kind in settings_classes().values() for name in kind.__dataclass_fields__}


def test_times_are_read_as_people_type_them():
    assert [seconds_in(text) for text in ("90", "15M", "1h30m", "1.5 d")] == [90, 900, 5400, 129600]
    assert {seconds_in(text) for text in ("", "h", "-1h", "1y", "1h30", "soon")} == {None}
    assert moment_of("1970-01-02T01:00+01:00") == 86400
    assert time.time() - 7200 <= moment_of("2h") <= time.time() - 7200


def test_any_text_is_made_harmless_and_json_keeps_its_value():
    rng = random.Random(1)
    for _ in range(500):
        text = "".join(chr(rng.choice([rng.randrange(0xA0), rng.randrange(0x2020, 0x2070), 0x5C])) for _ in range(20))
        assert not any(ord(each) < 32 or 127 <= ord(each) < 160 for each in set(harmless(text)) - set("\n\t"))
        assert json.loads(as_json(text)) == text


def test_doctor_finds_a_bad_access_setting_even_with_no_credentials_set(runbus, monkeypatch):
    monkeypatch.setenv("RUNBUS_ALLOWED_ORIGINS", "app.example.com")
    settings = runbus("doctor", "--json").json["findings"][0]
    assert (settings["level"], "allowed_origins" in settings["message"]) == ("fault", True)
