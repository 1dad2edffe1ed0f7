import json
import subprocess
import sys

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from runbus.errors import CATALOGUE, AgentError, RateLimitError
from runbus.errors.classifier import classify, classify_response, provider_words
from tests.models.failure_cases import RAISED_IN_STREAM, REFUSALS
from tests.models.fake_provider import failure

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def http():
    with httpx2.Client() as client:
        yield client


def raised_by(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def stream_with_sdk(api, http, **options):
    if api == "anthropic":
        client = anthropic.Anthropic(max_retries=0, http_client=http, **options)
        return list(client.messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))
    client = openai.OpenAI(max_retries=0, http_client=http, **options)
    return list(client.chat.completions.create(model="m", messages=HELLO, stream=True))


@pytest.mark.parametrize("case", REFUSALS + RAISED_IN_STREAM, ids=str)
def test_each_failure_gets_its_code_when_an_sdk_raises_it(provider, http, case):
    provider.script(case.reply)
    raised = raised_by(lambda: stream_with_sdk(case.provider, http))
    case.check(classify(raised))
    if case.code == "LLM_AUTH":
        assert not any(secret in provider_words(raised) for secret in case.secrets)


def test_each_refusal_gets_its_code_when_an_http_client_raises_it(provider, http):
    for case in REFUSALS:
        provider.script(case.reply)
        response = http.post(f"{provider.url}/v1/chat/completions", json={})
        case.check(classify(raised_by(response.raise_for_status)))


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"error": "model 'llama9' not found, try pulling it first"}, "MODEL_NOT_FOUND"),
        (400, {"message": "Input is too long for requested model."}, "CONTEXT_LENGTH"),
        (
            400,
            {"error": {"message": "input length and `max_tokens` exceed context limit: 9 + 9 > 9"}},
            "CONTEXT_LENGTH",
        ),
        (403, {"error": "Your team has used all available credits or reached its spending limit."}, "QUOTA_EXCEEDED"),
        (
            403,
            {"error": {"message": "The model requires moderation. Your input was flagged for x"}},
            "CONTENT_FILTERED",
        ),
        (400, {"error": {"metadata": {"raw": '{"error":{"code":"context_length_exceeded"}}'}}}, "CONTEXT_LENGTH"),
        (429, {"error": {"message": "Rate limit reached for requests per day (RPD). Visit /billing."}}, "RATE_LIMIT"),
        (429, "", "RATE_LIMIT"),
        (422, {"detail": [{"msg": "Field required"}]}, "PROVIDER_ERROR"),
        (200, {"error": {"code": 502, "message": "Upstream went away"}}, "PROVIDER_UNAVAILABLE"),
    ],
)
def test_the_rules_hold_for_other_providers_bodies(status, body, code):
    assert classify_response(status, body).code == code


@pytest.mark.parametrize(
    ("headers", "message", "seconds"),
    [
        ({"Retry-After": "1.5"}, "", 1.5),
        ({"retry-after": "0"}, "", 0),
        ({"retry-after": "nan"}, "", None),
        ({"retry-after": "-3"}, "", None),
        ({"retry-after": "soon"}, "Please try again in 20ms.", 0.02),
        ({}, "Try again in 1h2m3s", 3723),
        ({}, "Please wait 2 minutes before retrying.", 120),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0s"}, "", 360),
        ({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "6m0s"}, "", None),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1445412460000"}, "", 10),
        (
            {"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2015-10-21T07:27:42Z"},
            "",
            12,
        ),
    ],
)
def test_retry_hints_are_read_in_every_form(headers, message, seconds):
    headers = {"date": "Wed, 21 Oct 2015 07:27:30 GMT", **headers}
    assert classify_response(429, {"message": message}, headers).retry_after_seconds == seconds


def test_the_caller_is_told_how_long_to_wait_in_our_own_words():
    error = classify_response(429, "org-secret is over", {"retry-after": "20"})
    assert (error.message, error.action) == ("The model is busy. Try again in 20 seconds.", "wait")


def test_requests_is_understood_too(provider):
    provider.script(failure(429, headers={"retry-after": "7"}))
    error = classify(raised_by(requests.post(provider.url, json={}).raise_for_status))
    assert (error.code, error.retry_after_seconds) == ("RATE_LIMIT", 7)


def test_a_failure_is_found_under_wrappers_and_groups():
    wrapper = RuntimeError("node failed")
    wrapper.__cause__ = httpx.ConnectError("refused")
    assert classify(ExceptionGroup("tasks", [ValueError(), wrapper])).code == "NETWORK"
    ours = RateLimitError()
    assert classify(ExceptionGroup("tasks", [ours])) is ours


def test_what_is_no_provider_failure_is_left_alone(provider, http):
    bug, own, loop = KeyError("rate limit"), AgentError("Sorry."), ValueError()
    bug.__context__ = own.__cause__ = httpx.ConnectError("handled")
    loop.__cause__ = loop
    provider.script(failure(404, "No such order."))
    missing_order = raised_by(http.post(f"{provider.url}/orders/7", json={}).raise_for_status)
    assert [classify(error) for error in (bug, own, loop, missing_order, TimeoutError())] == [None] * 5


@pytest.mark.parametrize(("api", "variable"), [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY")])
def test_a_missing_key_is_named_for_the_operator(monkeypatch, tmp_path, http, api, variable):
    monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path))
    raised = raised_by(lambda: stream_with_sdk(api, http))
    assert classify(raised).code == "LLM_KEY_REQUIRED"
    assert variable in provider_words(raised)


FIELDS = st.sampled_from(["error", "message", "code", "type", "raw", "retryDelay", "x"])
BODIES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(FIELDS, inner)
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(200, 599), BODIES, st.dictionaries(st.sampled_from(["retry-after", "date"]), st.text()))
def test_any_response_gets_a_code_and_none_of_its_words(status, body, headers):
    error = classify_response(status, [body, {"message": "their-words"}], headers)
    assert error.code in CATALOGUE
    assert "their-words" not in json.dumps(error.to_event(), allow_nan=False)


def test_no_sdk_is_imported_until_it_is_used():
    code = (
        "import sys, runbus.models; runbus.models.Model('openai:m'); print({'openai', 'anthropic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
