import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runbus.errors import ConfigError
from runbus.tools import Approval, Flow, Gates, Guard, Rule, State, ToolContext, allow, ask, deny, tool

ANA = ToolContext(owner="ana")
WHOLE = {"order": "A1", "cents": 5}


@tool(safety="write")
def refund(order: str, cents: int, express: bool = False): ...


WRITE = refund.spec
READ, DESTRUCTIVE = replace(WRITE, safety="read"), replace(WRITE, safety="destructive")


async def judged(arguments=WHOLE, spec=WRITE, context=ANA, approval=None, **gates):
    verdict = await Gates(**gates).judge(spec, arguments, context, approval=approval, now=100)
    return verdict.decision, verdict.gate


@pytest.mark.parametrize(
    "arguments",
    ["[1]", "{", "null", '{"order": 1}', '{"owner": "bo"}', '{"cents": true}', '{"cents": 1e999}', "[" * 5000],
)
async def test_invalid_arguments_go_back(arguments):
    assert await judged(arguments, READ) == ("invalid", "arguments")


@pytest.mark.parametrize("arguments", ['{"cents": 5}', '{"cents": 5, "order": null, "express": null}'])
async def test_a_missing_argument_is_asked_for_with_its_schema(arguments):
    verdict = await Gates().judge(WRITE, arguments, ANA)
    assert verdict.schema == {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
    assert verdict.arguments == {"cents": 5, "express": False}


async def test_the_gates_come_in_order():
    states = [State("new", tools=[]), State("known", guards=["email"])]
    known = replace(ANA, state="known")
    assert await judged({"cents": "x"}, states=states) == ("invalid", "arguments")
    assert await judged(states=states) == ("deny", "state")
    assert await judged({}, context=known, states=states) == ("ask", "arguments")
    assert await judged(context=known, states=states) == ("ask", "guard")
    assert await judged(context=replace(known, profile={"email": " "}), states=states) == ("ask", "guard")
    assert await judged(context=replace(known, profile={"email": "a@b"}), states=states) == ("ask", "policy")


async def test_nobody_is_asked_about_a_call_that_would_be_denied():
    guarded = [State("new", guards=[Guard("email")])]
    assert await judged({}, DESTRUCTIVE, states=guarded) == ("deny", "policy")
    assert await judged({}, states=[State("new", tools=[])]) == ("deny", "state")
    assert await judged({"cents": 5}, rules=[deny("refund", when={"cents": 5})]) == ("deny", "policy")
    assert await judged({}, can_use_tool=lambda *_: deny(), states=guarded) == ("deny", "policy")
    assert await judged({}, can_use_tool=lambda name, arguments, _: arguments["cents"] < 9) == ("ask", "arguments")


async def test_the_strictest_rule_wins_and_sees_defaults():
    small = allow("refund", when={"cents": lambda cents: cents < 10})
    assert await judged(rules=[small]) == ("allow", "policy")
    assert await judged(WHOLE | {"cents": 10}, rules=[small]) == ("ask", "policy")
    assert await judged(rules=[small, ask("ref*")]) == ("ask", "policy")
    assert await judged(rules=[small, deny(when={"express": False})]) == ("deny", "policy")
    assert await judged(spec=READ, rules=[ask("refund")]) == ("ask", "policy")
    assert await judged(can_use_tool=lambda *_: allow()) == ("allow", "policy")
    assert await judged(can_use_tool=lambda *_: True) == ("ask", "policy")
    assert await judged(rules=[ask()], can_use_tool=lambda *_: allow()) == ("ask", "policy")


async def yes(_):
    return True


@pytest.mark.parametrize(
    "gates",
    [
        {"rules": [allow("refund", when={"cents": lambda cents: cents / 0})]},
        {"rules": [allow("refund", when={"cents": yes})]},
        {"rules": [deny("refund", when={"cnets": 5})]},
        {"can_use_tool": lambda *_: {}["x"]},
        {"can_use_tool": lambda *_: "allow"},
        {"can_use_tool": lambda *_: False},
        {"states": [State("new")], "context": replace(ANA, state="no longer declared")},
    ],
)
async def test_whatever_goes_wrong_denies(gates):
    assert (await judged(spec=READ, **gates))[0] == "deny"


async def test_a_schema_that_refers_elsewhere_is_not_followed(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    spec = replace(READ, parameters={"type": "object", "properties": {"order": {"$ref": path.as_uri()}}})
    assert (await judged(spec=spec))[0] == "deny"


async def test_a_callback_cannot_change_the_arguments():
    verdict = await Gates(can_use_tool=lambda name, arguments, _: arguments.clear()).judge(READ, WHOLE, ANA)
    assert verdict.arguments == WHOLE | {"express": False}


async def test_an_approval_is_bound_to_its_tool_its_arguments_its_time_and_its_giver():
    approval = Approval("refund", {"express": False} | WHOLE, expires_at=200)
    assert await judged(approval=approval) == ("allow", "approval")
    for other in (
        replace(approval, tool="pay"),
        replace(approval, arguments=approval.arguments | {"cents": 6}),
        replace(approval, arguments=approval.arguments | {"express": 0}),
        replace(approval, expires_at=99),
    ):
        assert await judged(approval=other) == ("ask", "policy")
    staff_only = replace(WRITE, approver="backend")
    assert await judged(spec=staff_only, approval=approval) == ("ask", "policy")
    assert await judged(spec=staff_only, approval=replace(approval, by_backend=True)) == ("allow", "approval")


async def test_only_a_rule_that_names_a_tool_lifts_a_backends_approval():
    staff_only = replace(WRITE, approver="backend")
    assert (await judged(spec=staff_only, rules=[allow()]))[0] == "ask"
    assert (await judged(spec=staff_only, rules=[allow("refund")]))[0] == "allow"


def test_a_misspelt_argument_is_refused_in_a_rule_with_a_pattern_too():
    with pytest.raises(ConfigError, match="sents"):
        Gates(rules=[ask("ref*", when={"sents": 5})]).check_names({"refund": WRITE})


ARGUMENTS = st.fixed_dictionaries({}, optional={"order": st.just("A1"), "cents": st.sampled_from([1, 2, "x", None])})
RULES = st.builds(
    Rule,
    st.sampled_from(["allow", "ask", "deny"]),
    st.sampled_from(["*", "refund", "pay"]),
    st.sampled_from([{}, {"cents": 1}]),
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from([READ, WRITE, DESTRUCTIVE]), ARGUMENTS, st.lists(RULES, max_size=3), st.none() | ARGUMENTS)
async def test_a_call_is_allowed_only_for_a_reason(spec, arguments, rules, approved):
    approval = None if approved is None else Approval("refund", approved | {"express": False}, 200)
    decision, _ = await judged(arguments, spec, approval=approval, rules=rules)
    effects = {rule.effect for rule in rules if rule.tool != "pay" and rule.when.items() <= arguments.items()}
    is_whole = "order" in arguments and arguments.get("cents") in (1, 2)
    is_free = "ask" not in effects and (spec is READ or "allow" in effects)
    may_run = spec is not DESTRUCTIVE and is_whole and "deny" not in effects and (is_free or approved == arguments)
    assert (decision == "allow") == may_run


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Gates(states=[State("a"), State("a")]),
        lambda: Gates(states=[State("a", on_success={"refund": "b"})]),
        lambda: Gates(states=[State("a", tools=["refnud"])]).check_names({"refund": WRITE}),
        lambda: Gates(rules=[deny("refnud")]).check_names({"refund": WRITE}),
        lambda: Gates(rules=[deny(refund)]).check_names({"refund": WRITE}),
        lambda: Gates(rules=[deny("refund", when={"cnets": 1})]).check_names({"refund": WRITE}),
        lambda: State("a", tools="refund"),
        lambda: Flow("f", goals=["a"], on_success={"refund": "b"}),
        lambda: Flow("f", goals=[]),
    ],
)
def test_a_slip_in_a_declaration_is_refused_at_once(declare):
    with pytest.raises(ConfigError):
        declare()
