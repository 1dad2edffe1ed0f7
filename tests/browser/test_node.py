"""Runs the checks that are written in JavaScript, in a folder laid out as a user's would be."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.stack.processes import ROOT

HERE = Path(__file__).parent


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_jsdoc_types_check():
    run(HERE / "node_modules/.bin/tsc", cwd=HERE)


@pytest.mark.parametrize("script", ["fetch.test.js", "copilotkit.test.js"])
def test_the_vendored_client_serves_the_real_packages(stack, tmp_path, script):
    for file in (HERE / script, HERE / "package.json", *(ROOT / "examples/copilotkit").glob("*.js")):
        shutil.copy(file, tmp_path)
    (tmp_path / "node_modules").symlink_to(HERE / "node_modules")
    (tmp_path / "client.js").write_text(httpx2.get(f"{stack.url}/runbus/client.js", trust_env=False).text)
    quiet = {"COPILOTKIT_TELEMETRY_DISABLED": "true", "DO_NOT_TRACK": "1"}
    run("node", script, cwd=tmp_path, SERVER=stack.url, API_KEY=stack.api_key, TOKEN=stack.token("node"), **quiet)
