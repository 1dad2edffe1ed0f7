import pytest
from playwright.sync_api import expect

from tests.browser.chatting import counted, violations
from tests.browser.test_questions import FORM

HOSTILE = '<img src=x onerror="window.hit=1"><script>window.hit=1</script><a href="javascript:hit=1">&amp;</a>'


def approval(tool, arguments):
    return {"message": tool, "metadata": {"runbus": {"kind": "approval", "tool": tool, "arguments": arguments}}}


def test_hostile_text_never_becomes_markup(chat):
    schema = {"properties": {HOSTILE: {"description": HOSTILE, "enum": [HOSTILE]}}}
    chat.open("ask", questions=[approval(HOSTILE, {HOSTILE: HOSTILE}), {"responseSchema": schema}]).say(HOSTILE)
    expect(chat.question).to_contain_text([HOSTILE, HOSTILE])
    expect(chat.said).to_have_text([HOSTILE])
    expect(chat.answers).to_have_text([HOSTILE])
    expect(chat.page.locator("runbus-chat").locator("img, script, a")).to_have_count(0)

    call = {"type": "TOOL_CALL_CHUNK", "toolCallId": "c", "toolCallName": HOSTILE, "delta": HOSTILE}
    result = {"type": "TOOL_CALL_RESULT", "messageId": "m", "toolCallId": "c", "content": HOSTILE}
    chat.open("script", events=[call, result], fail=HOSTILE).say("Hi")
    expect(chat.failure).to_contain_text(HOSTILE)
    expect(chat.page.locator(".activity :is(code, pre)")).to_have_text([HOSTILE] * 3)
    expect(chat.page.locator("runbus-chat").locator("img, script, a")).to_have_count(0)


def test_a_renderers_nodes_are_used_and_its_strings_stay_text(chat):
    script = "chat.renderMarkdown = text => Object.assign(document.createElement('em'), {textContent: text})"
    chat.open("echo", script=script).say("Hi")
    expect(chat.answers.locator("em")).to_have_text("You said: Hi")
    chat.page.evaluate("() => { chat.renderMarkdown = text => `<b>${text}</b>` }")
    expect(chat.answers).to_have_text(["<b>You said: Hi</b>"])


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 340)])
def test_it_passes_the_accessibility_check_and_fits_its_screen(chat, scheme, width):
    chat.page.emulate_media(color_scheme=scheme)
    chat.page.set_viewport_size({"width": width, "height": 800})
    chat.open("ask", questions=[approval("refund", {"id": "x" * 200}), {"responseSchema": FORM}]).say("y" * 200)
    expect(chat.question).to_have_count(2)
    expect(chat.page.locator("[aria-live=polite]")).to_contain_text("waiting for your answer")
    assert violations(chat.page) == []
    assert chat.page.get_by_role("log").evaluate("log => log.scrollWidth <= log.clientWidth")
    chat.open("keyed").say("Hi")
    expect(chat.page.get_by_role("alert")).to_contain_text("A model key is needed")
    assert violations(chat.page) == []


def test_an_approval_can_be_given_by_keyboard_alone(chat):
    chat.open("ask", questions=[approval("refund", {})]).say("Hi")
    expect(chat.question).to_be_visible()
    for key in ("Shift+Tab", "Shift+Tab", "Enter"):
        chat.page.keyboard.press(key)
    expect(chat.answers.last).to_have_text("Got [('resolved', {'approved': True})]")
    expect(chat.input).to_be_focused()


def test_a_100_000_token_answer_is_drawn_in_small_steps_while_the_person_types(chat, gate):
    """Work is counted and not timed: each character is written to the page about once, in a block of bounded size."""
    watch = """window.written = 0; const append = CharacterData.prototype.appendData;
        CharacterData.prototype.appendData = function (text) { written += text.length; append.call(this, text) }"""
    chat.open("tokens", script=watch, count=100_000, pauseAt=90_000, gate=gate).say("Count")
    expect(chat.answers).to_have_count(1)
    chat.input.press_sequentially("still here")
    expect(chat.input).to_have_value("still here")
    gate.touch()
    chat.wait_idle()
    blocks = chat.answers.locator("p").all_text_contents()
    assert "".join(blocks).strip() == counted(100_000)
    assert max(map(len, blocks)) <= 4000
    assert 0.5 < chat.page.evaluate("written") / len(counted(100_000)) < 1.1
    expect(chat.answers.locator("p").last).to_be_in_viewport()
