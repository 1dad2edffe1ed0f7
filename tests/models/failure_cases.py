"""Made-up failures, one for each way that a provider can fail on the wire. The expected codes are model-labelled."""

import json
from dataclasses import dataclass

from runbus.errors import CATALOGUE
from tests.models.fake_provider import Raw, Say, failure

JSON = {"content-type": "application/json"}
OPENAI_START = Say("Half an answer", finish=None).as_openai()
ANTHROPIC_START = Say("Half an answer", finish=None).as_anthropic()
OVERLOADED = 'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}\n\n'


@dataclass
class Case:
    name: str
    code: str
    reply: Raw
    wait: float | None = None
    secrets: tuple[str, ...] = ()
    provider: str = "openai"

    def __str__(self):
        return self.name

    def check(self, error):
        assert (error.code, error.retry_after_seconds) == (self.code, self.wait)
        assert error.retryable == CATALOGUE[self.code].retryable
        assert not [secret for secret in self.secrets if secret in json.dumps(error.to_event())]


def refusal(status, /, **error):
    return Raw(json.dumps({"error": error}), status, JSON)


def frame(**members):
    return f"data: {json.dumps(members)}\n\n"


def exhausted(period):
    details = [{"violations": [{"quotaId": f"RequestsPer{period}PerProject"}]}, {"retryDelay": "12s"}]
    return refusal(429, status="RESOURCE_EXHAUSTED", message="You exceeded your current quota.", details=details)


REFUSALS = [
    Case(
        "starred key", "LLM_AUTH", failure(401, "Incorrect API key provided: ab12****yz89."), secrets=("ab12", "yz89")
    ),
    Case("whole key", "LLM_AUTH", failure(401, "Incorrect API key provided: hunter2."), secrets=("hunter2",)),
    Case("bad key as 400", "LLM_AUTH", refusal(400, message="API key not valid.", status="INVALID_ARGUMENT")),
    Case("spent quota as 429", "QUOTA_EXCEEDED", failure(429, code="insufficient_quota")),
    Case("no credit as 400", "QUOTA_EXCEEDED", failure(400, "Your credit balance is too low."), provider="anthropic"),
    Case("payment required", "QUOTA_EXCEEDED", failure(402, "Add credits, or lower max_tokens.")),
    Case("daily allowance", "QUOTA_EXCEEDED", exhausted("Day")),
    Case("allowance per minute", "RATE_LIMIT", exhausted("Minute"), wait=12),
    Case("hint in ms", "RATE_LIMIT", failure(429, headers={"retry-after-ms": "250", "retry-after": "1"}), wait=0.25),
    Case("hint in words", "RATE_LIMIT", failure(429, "Rate limit reached. Try again in 2m5.5s."), wait=125.5),
    Case(
        "hint as a date",
        "RATE_LIMIT",
        failure(429, headers={"date": "Mon, 01 Jun 2026 10:00:00 GMT", "retry-after": "Mon, 01 Jun 2026 10:00:40 GMT"}),
        wait=40,
    ),
    Case("too long", "CONTEXT_LENGTH", failure(400, code="context_length_exceeded")),
    Case("too long in words", "CONTEXT_LENGTH", failure(400, "prompt is too long: 9 > 8"), provider="anthropic"),
    Case("too long as 429", "CONTEXT_LENGTH", failure(429, "Request too large for m: Limit 8, Requested 9.")),
    Case("too long as 500", "CONTEXT_LENGTH", failure(500, "Context size has been exceeded.", code="server_error")),
    Case("no room to answer", "CONTEXT_LENGTH", failure(400, "max_tokens must be at least 1, got -3.")),
    Case("filtered prompt", "CONTENT_FILTERED", failure(400, code="content_filter")),
    Case("unknown model", "MODEL_NOT_FOUND", failure(404, "The model `m` does not exist.")),
    Case("overloaded", "PROVIDER_UNAVAILABLE", failure(529, code="overloaded_error"), provider="anthropic"),
    Case("no capacity as 429", "PROVIDER_UNAVAILABLE", failure(429, "Service tier capacity exceeded.")),
    Case("garbled tool call", "PROVIDER_UNAVAILABLE", failure(400, code="tool_use_failed")),
    Case("proxy's page", "PROVIDER_UNAVAILABLE", Raw("<h1>Bad Gateway</h1>", 502, {}), secrets=("<h1>",)),
    Case("error in a list", "PROVIDER_ERROR", Raw('[{"error": {"message": "Unknown member."}}]', 400, JSON)),
]
RAISED_IN_STREAM = [
    Case("error frame", "PROVIDER_UNAVAILABLE", Raw([*OPENAI_START, frame(error={"type": "server_error"})])),
    Case("overloaded at once", "PROVIDER_UNAVAILABLE", Raw(OVERLOADED), provider="anthropic"),
    Case("overloaded later", "PROVIDER_UNAVAILABLE", Raw([*ANTHROPIC_START, OVERLOADED]), provider="anthropic"),
    Case("cut connection", "NETWORK", Raw(OPENAI_START, end="abort")),
]
MISSED_BY_SDKS = [
    Case("error with 200", "MODEL_NOT_FOUND", refusal(200, message="The model `m` does not exist.", code=404)),
    Case("filtered answer", "CONTENT_FILTERED", Raw(Say("Half", finish="content_filter").as_openai())),
    Case("blocked prompt", "CONTENT_FILTERED", Raw(frame(promptFeedback={"blockReason": "SAFETY"}))),
    Case(
        "unframed error", "PROVIDER_UNAVAILABLE", Raw([*OPENAI_START, json.dumps({"error": {"code": 503}}, indent=1)])
    ),
    Case("error field", "CONTEXT_LENGTH", Raw('error: {"message": "It exceeds the available context size."}\n\n')),
    Case("ends early", "NETWORK", Raw(OPENAI_START)),
    Case("done without a reason", "NETWORK", Raw([*OPENAI_START, "data: [DONE]\n\n"])),
    Case("stall", "NETWORK", Raw(OPENAI_START, end="stall")),
]
