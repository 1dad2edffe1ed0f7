"""A shop's assistant. Its tools run in the shop's own backend, which connects as a worker.

runbus dev examples/shop/app.py --port 8080
python examples/shop/backend.py http://127.0.0.1:8080
runbus run shop "I'd like to buy a kettle."

Set OPENAI_API_KEY, or MODEL and its key. Without one a mock model answers, and calls no tool.
"""

import os
from pathlib import Path

from runbus.agents import App
from runbus.assistant import Assistant
from runbus.tools import Flow, Guard, State, allow, deny

ALWAYS = ["search", "add_to_cart", "list_orders", "refund", "delete_account"]

assistant = Assistant(
    os.environ.get("MODEL", "openai:gpt-4.1-mini"),
    instructions="You help the customers of a kitchenware shop. Prices are in cents. Answer briefly.",
    worker_tools=[*ALWAYS, "checkout"],
    skills=Path(__file__).parent / "skills",
    rules=[
        allow("add_to_cart"),
        deny("refund", when={"cents": lambda cents: cents > 20_000}, reason="Staff handle refunds above 200.00."),
    ],
    states=[
        State("browsing", tools=ALWAYS, on_success={"add_to_cart": "shopping"}),
        State(
            "shopping",
            tools=[*ALWAYS, "checkout"],
            guards=[Guard("address", "Where should we deliver?", tools=["checkout"])],
            on_success={"checkout": "browsing"},
        ),
        State("suspended", tools=["list_orders"], description="Tell them to write to the shop's support."),
    ],
    flows=[
        Flow(
            "purchase",
            goals=["find a product", "fill the cart", "pay"],
            on_success={"search": "find a product", "add_to_cart": "fill the cart", "checkout": "pay"},
        )
    ],
)

app = App()
app.add("shop", assistant)
