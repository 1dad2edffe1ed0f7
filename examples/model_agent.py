"""An agent that calls a model twice: once for itself, and once for the reader.

OPENAI_API_KEY=... runbus dev examples/model_agent.py
"""

from runbus.agents import App, Run
from runbus.models import Model

app = App()
model = Model("openai:gpt-4.1-mini", fallbacks=["openai:gpt-4.1-nano"])

VOICES = {
    "billing": "You answer billing questions. Be exact about amounts and dates.",
    "other": "You are a friendly support agent. Answer briefly.",
}


@app.agent("support")
async def support(run: Run) -> dict[str, str]:
    sorting = await model.complete(run, instructions="Reply with one word: billing or other.", purpose="routing")
    topic = "billing" if sorting.text.strip().lower().startswith("billing") else "other"
    answer = await model.stream(run, instructions=VOICES[topic])
    return {"topic": topic, "model": answer.model}
