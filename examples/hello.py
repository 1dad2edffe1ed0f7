"""The smallest agent. Serve it with `runbus dev examples/hello.py`, then try `runbus run hello World`."""

from runbus.agents import App, Run

app = App()


@app.agent("hello")
async def hello(run: Run):
    yield f"Hello, {run.text}!"
