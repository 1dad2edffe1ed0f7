"""The official AG-UI client as a judge of event streams. It needs node, and `npm install` in this folder."""

import json
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent


def judge(streams: list[dict]) -> list[dict]:
    """Takes `{"events", "name"?, "input"?: {"messages", "state"}}` for each stream.

    Gives `{"name", "valid", "index", "messages", "state"}` for each, in order. One call starts one process.
    """
    assert (FOLDER / "node_modules").is_dir(), f"Run `npm install --no-package-lock` in {FOLDER}"
    lines = "".join(json.dumps({"name": str(number), **stream}) + "\n" for number, stream in enumerate(streams))
    node = subprocess.run(["node", "verdict.mjs"], cwd=FOLDER, input=lines.encode(), capture_output=True, check=False)
    assert node.returncode == 0, node.stderr.decode(errors="replace")
    verdicts = [json.loads(line) for line in node.stdout.splitlines()]
    assert len(verdicts) == len(streams)
    return verdicts
