"""Uses the widget as a person does, on a page that has one script tag and one element."""

import json
from pathlib import Path

from playwright.sync_api import expect

AXE = Path(__file__).with_name("node_modules") / "axe-core/axe.min.js"
PAGE = """<!doctype html><html lang="en"><title>Shop</title><link rel="icon" href="data:,">
<meta name="viewport" content="width=device-width"><script type="module" src="{url}/runbus.js"></script>
<main><h1>Shop</h1><runbus-chat agent="{agent}" {attributes}></runbus-chat></main>
<script>const chat = document.querySelector("runbus-chat"); chat.forwardedProps = {props}; {script}</script>"""


class Chat:
    def __init__(self, page, site, stack):
        self.page, self.site, self.stack = page, site, stack
        self.input = page.get_by_role("textbox", name="Message")
        self.said, self.answers = page.locator(".user .text"), page.locator(".assistant .text")
        self.failure, self.question = page.locator(".failure"), page.locator(".question")
        self.status, self.notes = page.locator(".status"), page.locator(".notes")

    def open(self, agent, attributes="", script="", origin=None, **props):
        encoded = json.dumps(props, default=str).replace("<", "\\u003c")
        self.site.html = PAGE.format(
            url=self.stack.url, agent=agent, attributes=attributes, props=encoded, script=script
        )
        self.page.goto(origin or self.site.url)
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def wait_idle(self):
        expect(self.button("Send")).to_be_enabled()

    def say(self, text):
        self.wait_idle()
        self.input.fill(text)
        self.input.press("Enter")

    def mend(self):
        self.page.evaluate("chat.forwardedProps = {}")


def violations(page):
    page.evaluate(AXE.read_text())
    found = page.evaluate("axe.run()")
    assert found["passes"]
    return [(each["id"], [node["html"] for node in each["nodes"]]) for each in found["violations"]]


def counted(count):
    return " ".join(map(str, range(count)))
