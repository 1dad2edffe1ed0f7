import hashlib

import jwt
import pytest
from playwright.sync_api import expect


@pytest.mark.parametrize(
    ("code", "title"), [("PROVIDER_UNAVAILABLE", "A temporary problem"), ("NEVER_HEARD_OF", "Something went wrong")]
)
def test_retry_doubles_nothing_even_after_a_reload(chat, code, title):
    chat.open("flaky", error={"code": code}).say("Hi")
    expect(chat.failure).to_contain_text(title)
    chat.page.reload()
    expect(chat.failure).to_contain_text(title)
    chat.mend()
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["Saw: Hi"])
    expect(chat.said).to_have_text(["Hi"])


def test_a_lasting_fault_offers_no_retry(chat):
    chat.open("flaky", error={"code": "QUOTA_EXCEEDED"}).say("Hi")
    expect(chat.failure).to_contain_text("Trying again will not help.")
    expect(chat.button("Retry")).to_have_count(0)


def test_wait_counts_down_to_a_retry(chat):
    chat.page.clock.install()
    chat.open("flaky", error={"code": "RATE_LIMIT", "retry_after_seconds": 600}).say("Hi")
    expect(chat.button("Retry in 10 min")).to_be_disabled()
    chat.page.clock.fast_forward(600_000)
    chat.mend()
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["Saw: Hi"])


def test_shorten_gives_the_message_back_to_be_edited(chat):
    chat.open("flaky", error={"code": "CONTEXT_LENGTH"}).say("Very long")
    expect(chat.failure).to_contain_text("Shorten your message")
    chat.button("Edit message").click()
    expect(chat.input).to_have_value("Very long")
    chat.page.reload()
    chat.wait_idle()
    expect(chat.said).to_have_count(0)
    expect(chat.input).to_have_value("Very long")
    chat.mend()
    chat.say("Short")
    expect(chat.answers).to_have_text(["Saw: Short"])


def test_a_key_can_be_entered_and_forgotten(chat):
    chat.open("keyed").say("Hi")
    chat.page.get_by_label("Model key").fill("ключ")
    chat.button("Save and retry").click()
    expect(chat.failure).to_contain_text("a character that no key has")
    chat.page.get_by_label("Model key").fill(" sk-12345 ")
    chat.button("Save and retry").click()
    expect(chat.answers).to_have_text(["The key has 8 characters."])
    chat.button("Forget key").click()
    assert "sk-12345" not in chat.page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_the_pages_own_key_is_checked_again_on_focus(chat):
    chat.open("keyed", 'settings-url="/settings"', "chat.modelKey = () => window.key").say("Hi")
    expect(chat.page.get_by_role("link", name="Open settings")).to_have_attribute("href", "/settings")
    chat.page.evaluate("window.key = 'abc'; dispatchEvent(new Event('focus'))")
    expect(chat.answers).to_have_text(["The key has 3 characters."])


def test_an_expired_token_is_refreshed_unseen(chat, stack):
    old, new = stack.token("ana", -100), stack.token("ana")
    chat.open("echo", script=f"chat.token = async ({{refresh}}) => refresh ? '{new}' : '{old}'").say("Hi")
    expect(chat.answers).to_have_text(["You said: Hi"])


def test_a_guest_whose_token_has_expired_becomes_a_new_guest_and_stays_that_one(chat, stack):
    def kept():
        return chat.page.evaluate("name => JSON.parse(localStorage[name])", name)

    chat.open("echo").wait_idle()
    [name] = chat.page.evaluate("Object.keys(localStorage).filter((name) => name.endsWith(':guest'))")
    key = hashlib.sha256(b"runbus guest\0" + stack.settings["secret_key"].encode()).digest()
    old = jwt.decode(kept(), key, ["HS256"])
    expired = jwt.encode(old | {"exp": 1}, key, headers=jwt.get_unverified_header(kept()))
    chat.page.evaluate("([name, token]) => { localStorage[name] = JSON.stringify(token) }", [name, expired])
    chat.page.reload()
    chat.say("Hi")
    expect(chat.answers).to_have_text(["You said: Hi"])
    assert jwt.decode(kept(), key, ["HS256"])["sub"] != old["sub"]
    chat.page.reload()
    expect(chat.answers).to_have_text(["You said: Hi"])


def test_signing_in_keeps_what_was_typed(chat, stack):
    chat.open("echo", f'token="{stack.token("bo", -100)}" sign-in-url="/login"')
    expect(chat.failure).to_contain_text("The token has expired.")
    expect(chat.page.get_by_role("link", name="Sign in")).to_have_attribute("href", "/login")
    chat.input.fill("Hi")
    chat.input.press("Enter")
    chat.page.evaluate("token => { chat.token = token }", stack.token("bo"))
    chat.button("Send").click()
    expect(chat.answers).to_have_text(["You said: Hi"])


@pytest.mark.parametrize("code", ["ORIGIN_NOT_ALLOWED", "AUTH_REQUIRED", "IDENTITY_MISMATCH"])
def test_a_refusal_says_what_is_wrong_and_is_not_repeated(chat, site, stack, code):
    page, words = {
        "ORIGIN_NOT_ALLOWED": ({"origin": site.url.replace("127.0.0.1", "localhost")}, "allowed_origins"),
        "AUTH_REQUIRED": ({"script": "chat.token = () => 'wrong'"}, "not valid"),
        "IDENTITY_MISMATCH": (
            {"script": f"chat.token = '{stack.token('cy')}'; chat.options = {{owner: 'di'}}"},
            "signed in as someone else",
        ),
    }[code]
    asked = []
    chat.page.on("request", lambda request: "/api/" in request.url and asked.append(request.url))
    chat.open("echo", **page)
    expect(chat.failure).to_contain_text(code)
    expect(chat.failure).to_contain_text(words)
    assert len(asked) == 1
