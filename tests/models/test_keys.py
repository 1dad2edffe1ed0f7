import traceback
from weakref import WeakSet

import pytest
from structlog.testing import CapturingLogger

from runbus.errors import ConfigError, RunbusError
from runbus.models import Endpoint, Model, caller, check
from runbus.models import model as model_module
from runbus.testing import run_agent
from tests.models.asking import ask
from tests.models.fake_provider import KEY, Raw, Say, failure

USER_KEY = "users-own-key-9876543210"


@pytest.fixture
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")


@pytest.fixture
def logged(monkeypatch):
    logger = CapturingLogger()
    monkeypatch.setattr(caller, "log", logger)
    monkeypatch.setattr(model_module, "log", logger)
    return logger.calls


async def test_under_dev_a_mock_answers_and_says_so(provider, monkeypatch, no_key, logged):
    monkeypatch.setenv("RUNBUS_DEV", "1")
    model = Model("openai:m")
    model.check()
    assert "OPENAI_API_KEY" in str(logged)
    assert "mock model" in (await ask(model)).text
    assert provider.requests == []


@pytest.mark.parametrize("environment", [{}, {"RUNBUS_DEV": "1", "RUNBUS_REQUIRE_LLM_KEY": "1"}])
async def test_otherwise_a_missing_key_fails_the_check_and_no_mock_answers(monkeypatch, no_key, logged, environment):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(model_module, "_models", WeakSet())
    model = Model("openai:m")
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        check()
    error = (await ask(model)).error
    assert (error.code, error.action) == ("LLM_KEY_REQUIRED", "none")
    assert "OPENAI_API_KEY" in str(logged)


def test_the_check_covers_fallbacks_but_wants_no_key_that_is_not_needed(no_key):
    Model("openai:m", user_keys="required").check()
    Model("ollama:m").check()
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        Model("anthropic:m", fallbacks=["openai:m"]).check()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Model(""), "provider:model"),
        (lambda: Model(None), "provider:model"),
        (lambda: Model("gpt-4"), "provider:model"),
        (lambda: Model("acme:m"), "acme"),
        (lambda: Model("openai:m", retries=-1), "retries"),
        (lambda: Model("openai:m", retries="many"), "retries"),
        (lambda: Model("openai:m", user_keys="maybe"), "user_keys"),
        (lambda: Model(Endpoint("openai:m", context_window=0)), "context_window"),
        (lambda: Model(Endpoint("openai:m", base_url="127.0.0.1:80")), "OPENAI_BASE_URL"),
        (lambda: Model(Endpoint("openai:m", api_key="two words")), "OPENAI_API_KEY"),
    ],
)
def test_a_bad_setting_is_named_at_start_up(make, named):
    with pytest.raises(ConfigError, match=named):
        make().check()


@pytest.mark.parametrize(
    ("policy", "brought", "used"),
    [("off", USER_KEY, KEY), ("allowed", USER_KEY, USER_KEY), ("allowed", None, KEY), ("required", USER_KEY, USER_KEY)],
)
async def test_the_policy_decides_whose_key_is_used(provider, name, policy, brought, used):
    await ask(Model(name, user_keys=policy), model_key=brought)
    (request,) = provider.requests
    assert request.key == used
    assert ({KEY, USER_KEY} - {used}).pop() not in str(request.headers)


@pytest.mark.parametrize(("brought", "code"), [(None, "LLM_KEY_REQUIRED"), ("line\nbreak", "LLM_AUTH")])
async def test_a_user_without_a_usable_key_is_sent_to_settings(provider, brought, code):
    error = (await ask(Model("openai:m", user_keys="required"), model_key=brought)).error
    assert (error.code, error.action, provider.requests) == (code, "open_settings", [])


async def test_a_users_key_stays_with_its_provider_and_its_failure_with_its_user(provider, spare):
    provider.script(lambda request: failure(401) if request.key == USER_KEY else Say("Fine."))
    elsewhere = [Endpoint("openai:m", base_url=spare.url), "anthropic:m"]
    model = Model("openai:m", fallbacks=["openai:small", *elsewhere], user_keys="allowed")
    error = (await ask(model, model_key=USER_KEY)).error
    assert (error.code, error.action) == ("LLM_AUTH", "open_settings")
    assert [(request.body["model"], request.key) for request in provider.requests] == [
        ("m", USER_KEY),
        ("small", USER_KEY),
    ]
    assert spare.requests == []
    assert (await ask(model)).result["model"] == "openai:m"


async def test_a_redirect_is_not_followed_with_the_key(provider, spare, name):
    provider.script(Raw("", 307, {"location": f"{spare.url}/v1/messages"}))
    assert (await ask(Model(name))).error.code == "PROVIDER_ERROR"
    assert spare.requests == []


@pytest.mark.parametrize("key", ["zz9fake", KEY])
async def test_a_key_that_the_provider_quotes_is_in_no_event_log_or_traceback(provider, logged, name, key):
    provider.script(failure(401, f"Nope, {key} is wrong, as is {key[:4]}****{key[-3:]}."))
    printed = []

    async def agent(run):
        try:
            await Model(Endpoint(name, api_key=key)).stream(run)
        except RunbusError as error:
            printed.extend(traceback.format_exception(error))
            raise

    outcome = await run_agent(agent, "Hi")
    assert (outcome.error.code, outcome.error.action) == ("LLM_AUTH", "none")
    assert "Nope" in str(logged)
    assert "Nope" not in str(outcome.events)
    assert not any(part in str([logged, printed, outcome.events]) for part in (key, f"{key[:4]}*"))
