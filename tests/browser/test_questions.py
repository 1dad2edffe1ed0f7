import json

import pytest
from playwright.sync_api import expect

from tests.models.fake_provider import Say, failure

ARGUMENTS = json.dumps({"order_id": 9007199254740993, "note": "safe\u202eevil"})
FORM = {
    "type": "object",
    "properties": {
        "post_code": {"type": "string", "pattern": "^[0-9]+$"},
        "boxes": {"type": "integer", "minimum": 1},
        "speed": {"$ref": "#/$defs/Speed"},
        "gift": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["post_code", "boxes", "speed", "gift"],
    "$defs": {"Speed": {"enum": ["slow", "fast"]}},
}


@pytest.mark.parametrize(("choice", "state"), [("Approve", "Done"), ("Deny", "Failed")])
def test_an_approval_shows_the_exact_arguments_and_outlives_a_reload(chat, provider, choice, state):
    provider.script(Say(calls=[("c1", "cancel_order", ARGUMENTS)]), Say("All settled."))
    chat.open("support").say("Cancel it")
    expect(chat.question).to_be_visible()
    chat.page.reload()
    expect(chat.question.locator("pre")).to_have_text('{ "order_id": 9007199254740993, "note": "safe\\u202eevil" }')
    chat.button(choice).click()
    expect(chat.answers).to_have_text(["All settled."])
    expect(chat.page.locator(".state")).to_have_text([state])
    assert ("Cancelled 9007199254740993." in provider.requests[-1].text) == (choice == "Approve")


def test_an_approval_that_is_the_businesss_can_only_be_withdrawn(chat, provider):
    provider.script(Say(calls=[("c1", "credit", '{"cents": 500}')]), Say("As you wish."))
    chat.open("support").say("Credit me")
    expect(chat.question).to_be_visible()
    assert chat.question.get_by_role("button").all_inner_texts() == ["Withdraw"]
    expect(chat.question).to_contain_text("Waiting for approval by the business")
    expect(chat.question.locator("pre")).to_have_text('{ "cents": 500 }')
    chat.button("Withdraw").click()
    expect(chat.answers).to_have_text(["As you wish."])
    expect(chat.question).to_have_count(0)
    assert "credit was not run" in provider.requests[-1].text


def test_retry_after_an_approved_call_keeps_its_result(chat, provider):
    provider.script(Say(calls=[("c1", "cancel_order", ARGUMENTS)]), failure(503))
    chat.open("support").say("Cancel it")
    chat.button("Approve").click()
    expect(chat.failure).to_contain_text("PROVIDER_UNAVAILABLE")
    provider.script(Say("All sett", finish="length"))
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["All sett"])
    expect(chat.notes).to_contain_text("cut short")
    assert provider.requests[-1].text.count("Cancelled 9007199254740993.") == 1


def test_a_form_sends_typed_values_and_keeps_them_when_refused(chat):
    chat.open("ask", questions=[{"message": "Where to?", "responseSchema": FORM}]).say("Ship it")
    field = chat.page.get_by_label
    field("Post code").fill("none")
    field("Boxes").fill("2")
    field("Speed").select_option("fast")
    field("Gift").select_option("No")
    chat.button("Submit").click()
    expect(chat.failure).to_contain_text("post_code")
    field("Post code").fill("0150")
    chat.button("Submit").click()
    expect(chat.answers.last).to_have_text(
        "Got [('resolved', {'post_code': '0150', 'boxes': 2, 'speed': 'fast', 'gift': False})]"
    )


def test_several_questions_are_answered_together_and_an_expired_one_is_let_go(chat):
    chat.open("ask", questions=["Name?", {"message": "Too late?", "expiresAt": "2020-01-01T00:00:00"}]).say("Hi")
    chat.page.get_by_label("Your answer").fill("Ana")
    chat.button("Submit").click()
    chat.button("Continue").click()
    expect(chat.answers.last).to_have_text("Got [('resolved', 'Ana'), ('cancelled', None)]")


def test_writing_instead_of_answering_cancels_the_question(chat):
    chat.open("ask", questions=["Name?"]).say("Hi")
    expect(chat.question).to_be_visible()
    chat.say("Never mind")
    expect(chat.answers.last).to_have_text("Got [('cancelled', None)]")
