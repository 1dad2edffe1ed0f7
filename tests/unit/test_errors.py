import json

import pytest

from runbus import errors
from runbus.errors import CATALOGUE, class_for, error_from_dict, error_from_event


@pytest.mark.parametrize("code", CATALOGUE)
def test_every_code_comes_back_from_the_wire_as_it_went(code):
    error = class_for(code)(code=code, retry_after_seconds=3, details={"a": 1})
    for back in (error_from_event(json.loads(json.dumps(error.to_event()))), error_from_dict(error.to_dict())):
        assert (type(back), back.to_dict()) == (type(error), error.to_dict())
    assert CATALOGUE[type(error).default_code].kind == error.kind == CATALOGUE[code].kind


def test_what_a_class_adds_survives_the_wire():
    denied = error_from_event(errors.PermissionDeniedError(tool_name="refund", reason="policy").to_event())
    assert (denied.tool_name, denied.reason) == ("refund", "policy")
    assert error_from_event(errors.ProviderError(status=418).to_event()).status == 418
    assert error_from_event(errors.RateLimitError(retry_after_seconds=20).to_event()).retry_after_seconds == 20


def test_an_unknown_code_is_taken_by_its_kind_or_as_an_agents_own():
    assert type(error_from_dict({"code": "NEW", "kind": "provider"})) is errors.ProviderError
    foreign = error_from_event({"type": "RUN_ERROR", "message": "boom", "code": "theirs"})
    assert (type(foreign), foreign.code, str(foreign)) == (errors.AgentError, "theirs", "boom")


def test_aborts_say_which_they_are():
    flags = [
        (each.is_cancelled, each.is_disconnected)
        for each in (errors.AbortError(), errors.AbortError(code="DISCONNECTED"))
    ]
    assert flags == [(True, False), (False, True)]
