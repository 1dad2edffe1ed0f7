"""`helm test`: makes one run over HTTP, and fails unless it finishes."""

import json
import os
import sys
import urllib.error
import urllib.request

url, text = sys.argv[1:]
key = os.environ.get("API_KEYS", "").split(",")[0].strip()
body = {"messages": [{"role": "user", "content": text}]}
headers = {"Content-Type": "application/json", "Runbus-Owner": "helm-test"}
if key:
    headers["Authorization"] = f"Bearer {key}"

try:
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=60) as stream:
        events = [json.loads(line.removeprefix(b"data:")) for line in stream if line.startswith(b"data:")]
except urllib.error.HTTPError as refusal:
    sys.exit(f"The run was refused: {refusal.read().decode()}")
print(*(event["type"] for event in events))
if not events or events[-1]["type"] != "RUN_FINISHED":
    sys.exit(f"The run did not finish: {events[-1:]}")
