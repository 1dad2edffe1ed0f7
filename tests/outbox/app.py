from runbus.agents import App, Run
from runbus.assistant import Assistant
from runbus.errors import AgentError
from runbus.tools import ToolContext, tool

app = App()


@app.agent("echo")
async def echo(run: Run):
    if run.resume:
        await run.say(f"Answered: {run.resume[0].payload}")
    elif run.text == "ask":
        run.interrupt(id="colour", message="Which colour?")
    elif run.text == "fail":
        raise AgentError("That went wrong.")
    elif run.text == "recall":
        await run.say(" | ".join(message["content"] for message in run.messages))
    elif run.text.startswith("long "):
        await run.say(" ".join(f"w{number}" for number in range(int(run.text[5:]))))
    else:
        await run.say(f"You said: {run.text}")
    return {"caller": run.caller}


@tool(safety="write")
async def refund(ctx: ToolContext) -> str:
    """Refund the order."""
    return f"refunded {ctx.owner}"


@tool(safety="write")
async def close_account() -> str:
    """Close the account."""
    return "closed"


@tool(safety="write", approver="backend")
async def wire() -> str:
    """Wire money."""
    return "wired"


app.add("shop", Assistant("openai:m", tools=[refund, close_account, wire]))
