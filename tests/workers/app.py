from runbus.agents import App
from runbus.assistant import Assistant
from runbus.tools import Flow, State, allow

app = App()
app.add(
    "far",
    Assistant(
        "openai:m",
        worker_tools=["whoami", "hold", "pay", "raw", "promote", "fail", "big", "shifty"],
        rules=[allow("hold")],
        tool_retries=0,
        states=[State("new"), State("vip"), State("banned", tools=[])],
        flows=[Flow("signup", ["email", "card"])],
    ),
)
