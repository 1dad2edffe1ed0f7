from runbus.testing import run_agent


async def ask(model, asked="Hi", *, after=None, model_key=None, **options):
    """One run whose result is the model's streamed answer to `asked`, a text or a list of messages."""

    async def agent(run):
        return await model.stream(run, **options)

    messages = [user(asked)] if isinstance(asked, str) else asked
    return await run_agent(agent, messages=messages, after=after, model_key=model_key)


def user(content, id="u"):
    return {"id": id, "role": "user", "content": content}


def conversation(exchanges):
    """About 105 tokens for each exchange, and then a short question."""
    filler = "The weather was mild and the shop was open all day long. " * 3 + "That is all."
    messages = []
    for n in range(exchanges):
        reply = {"id": f"a{n}", "role": "assistant", "content": f"Reply {n}. {filler}"}
        messages += [user(f"Question {n}. {filler}", f"u{n}"), reply]
    return [*messages, user("The last question: is the shop open?", "last")]


def events_of(outcome, kind):
    return [event for event in outcome.events if event["type"] == kind]


def notices(outcome, name):
    return [event["value"] for event in events_of(outcome, "CUSTOM") if event["name"] == name]
