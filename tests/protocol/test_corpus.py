"""Streams with the official client's recorded verdict."""

import json
from pathlib import Path

import pytest

from runbus.protocol import RULES, judge
from tests import oracle

CORPUS = Path(__file__).parent / "corpus"
DOCS = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text


def load(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


GENERATED = load(CORPUS / "streams.jsonl")
REAL = load(*sorted(CORPUS.glob("real/*.jsonl")))
REFUSED = {
    "lenient/state/failing-patch-skipped-whole": "patch-failed",
    "lenient/state/unknown-op-dropped": "patch-failed",
    "lenient/activity/delta-unknown-id-and-failing-patch": "patch-failed",
    "lenient/retired/thinking-translated": "retired-event",
}
KEPT_WHOLE = {"lenient/unknown/fields-stripped", "lenient/unknown/message-role-and-part-dropped"}
BY_NAME = {stream["name"]: stream for stream in GENERATED}


@pytest.mark.parametrize(
    "stream",
    [stream for stream in GENERATED + REAL if stream["name"] not in {*REFUSED, *KEPT_WHOLE}],
    ids=lambda stream: stream["name"],
)
def test_verdict_index_messages_and_state_are_the_official_clients(stream):
    start = stream.get("input", {})
    verdict = judge(stream["events"], start.get("messages", ()), start.get("state"))
    assert (verdict.valid, verdict.index) == (stream["valid"], stream["index"]), verdict.message
    assert (verdict.messages, verdict.state) == (stream["messages"], stream["state"])
    assert verdict.valid or verdict.rule in RULES


@pytest.mark.parametrize(("name", "rule"), REFUSED.items())
def test_what_the_client_would_skip_or_make_up_is_refused(name, rule):
    assert judge(BY_NAME[name]["events"]).rule == rule


@pytest.mark.parametrize("name", sorted(KEPT_WHOLE))
def test_fields_roles_and_parts_of_a_newer_version_stay_in_the_transcript(name):
    events = BY_NAME[name]["events"]
    verdict = judge(events)
    assert verdict.valid
    assert verdict.messages == events[1]["messages"]


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("bad/run/text-first", "run-not-started"),
        ("bad/run/start-while-active", "run-active"),
        ("bad/run/finish-twice", "run-ended"),
        ("bad/tool/start-twice", "duplicate-start"),
        ("bad/text/content-after-end", "not-open"),
        ("bad/step/open-at-finish", "open-at-finish"),
        ("bad/subagent/unknown-parent", "unknown-parent"),
        ("bad/owner/args-from-other-subagent", "wrong-owner"),
        ("bad/chunk/tool-first-without-name", "chunk-incomplete"),
        ("bad/chunk/role-changes", "chunk-conflict"),
        ("bad/chunk/ambiguous-lane", "chunk-ambiguous"),
        ("bad/schema/empty-interrupts", "invalid-event"),
    ],
)
def test_rule_names_are_stable(name, rule):
    assert judge(BY_NAME[name]["events"]).rule == rule


def test_the_installed_client_still_gives_the_recorded_verdicts():
    streams = GENERATED + REAL
    for stream, verdict in zip(streams, oracle.judge(streams), strict=True):
        assert verdict == {key: stream[key] for key in verdict}


def test_the_manual_lists_every_rule_and_every_lenient_stream():
    manual = DOCS(encoding="utf-8")
    for rule, sentence in RULES.items():
        assert f"| `{rule}` | {sentence} |" in manual
    for name in BY_NAME:
        if name.startswith("lenient/"):
            (row,) = [line for line in manual.splitlines() if f"`{name.removeprefix('lenient/')}`" in line]
            assert (f"refused: `{REFUSED[name]}`" if name in REFUSED else "accepted") in row
