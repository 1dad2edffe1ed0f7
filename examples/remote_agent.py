"""Any AG-UI endpoint, in any language, gains stored runs, reconnecting readers and error codes.

AGENT_URL=http://127.0.0.1:9000/agent AGENT_TOKEN=... runbus dev examples/remote_agent.py
"""

import os

from runbus.adapters.remote import RemoteAdapter
from runbus.agents import App

headers = {"Authorization": f"Bearer {os.environ['AGENT_TOKEN']}"} if "AGENT_TOKEN" in os.environ else {}

app = App()
app.add("remote", RemoteAdapter(os.environ["AGENT_URL"], headers=headers))
