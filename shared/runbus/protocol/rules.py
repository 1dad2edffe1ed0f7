"""The stable names of the rules that an event can break, and the error that reports one."""

from runbus.errors import ProtocolError, VerificationError

RULES: dict[str, str] = {
    "invalid-json": "An event is one JSON object in UTF-8, nested at most 128 deep.",
    "invalid-event": "An event has a type, its required fields, and a value of the right kind in each known field.",
    "retired-event": "The THINKING events of AG-UI 0.x are replaced by the REASONING events.",
    "run-not-started": "The first event is RUN_STARTED or RUN_ERROR.",
    "run-active": "A run starts only after the one before it has ended.",
    "run-ended": "Only RUN_STARTED or RUN_ERROR follows RUN_FINISHED, and only RUN_STARTED follows RUN_ERROR.",
    "duplicate-start": "What is open cannot start again, and a subagent id starts only once in a run.",
    "not-open": "Content and endings need their message, tool call, reasoning span, step or subagent to be open.",
    "open-at-finish": "Every message, tool call, reasoning span, step and subagent ends before RUN_FINISHED.",
    "unknown-parent": "A subagent's parent has started earlier in the same run.",
    "wrong-owner": "An event's subagentRunId is that of whoever owns the message, tool call or activity.",
    "patch-failed": "Every operation of a state or activity patch applies.",
    "chunk-incomplete": "The first chunk of an item has its id, and that of a tool call also its name.",
    "chunk-conflict": "A later chunk does not change its item's role, name or parent message.",
    "chunk-ambiguous": "A chunk with no id and no subagentRunId has only one item that it could continue.",
    "chunk-unexpanded": "Chunks are expanded by the host, so none reaches the verifier.",
}

_LONGEST_QUOTE = 200


def shorten(text: str) -> str:
    """Keeps an error small, whatever the size of the value that it quotes."""
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE // 2]}…{text[-_LONGEST_QUOTE // 2 :]}"


def bad_value(rule: str, event_type: str | None, problem: str) -> ProtocolError:
    message = f"{event_type or 'The event'} is not valid: {shorten(problem)}."
    return ProtocolError(message, details={"rule": rule, "event": event_type})


def violation(rule: str, event_type: str, item_id: str | None, problem: str) -> VerificationError:
    item_id = item_id and shorten(item_id)
    subject = event_type if item_id is None else f"{event_type} for {item_id!r}"
    return VerificationError(
        f"{subject} breaks the rule {rule}: {problem}.", details={"rule": rule, "event": event_type, "id": item_id}
    )
