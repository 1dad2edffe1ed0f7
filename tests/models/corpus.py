"""Failures that providers have sent, each with its public source. The expected codes are model-labelled."""

import json
from pathlib import Path

from tests.models.fake_provider import Raw

CASES = [json.loads(line) for line in Path(__file__).with_name("provider-errors.jsonl").read_text().splitlines()]


def name_of(case):
    return case["name"]


def reply_for(case):
    return Raw(case["body"], case["status"], case["headers"], case.get("end", "close"))


def assert_as_expected(error, case):
    found = {"code": error.code, "retryable": error.retryable, "retry_after_seconds": error.retry_after_seconds}
    assert found == case["expect"]
    for secret in case.get("must_not_leak", ()):
        assert secret not in json.dumps(error.to_event())
