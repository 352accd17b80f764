import re

from hypothesis import given, strategies as st

import modelport as mp
from modelport.domain.tools.permissions import PERMISSION_ACTIONS, decide, matches_pattern
from tests.support.turns import FINAL_TURN, encode_turn, make_scripted_layer, run_loop_sync

TEXT_STRATEGY = st.text("ab /.[]!\n*?", max_size=8)
TOOL_NAMES = ["read", "edit", "bash"]
PERMISSION_RULES_STRATEGY = st.lists(
    st.builds(
        mp.Rule,
        st.sampled_from([*TOOL_NAMES, "*"]),
        st.sampled_from(["*", "a*", "b"]),
        st.sampled_from(PERMISSION_ACTIONS),
    )
)
TOOL_CALL_STRATEGY = st.tuples(
    st.sampled_from([*TOOL_NAMES, "READ", "invalid", "other"]),
    st.sampled_from([{"path": "a"}, {"path": "b"}, {"path": 1}, '{"path": "a']),
)
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


@given(TEXT_STRATEGY, TEXT_STRATEGY)
def test_wildcard_matches_equivalent_regex(pattern, text):
    prefix, suffix_regex = (pattern[:-2], "( .*)?") if pattern.endswith(" *") else (pattern, "")
    regex = "".join({"*": ".*", "?": "."}.get(char) or re.escape(char) for char in prefix) + suffix_regex
    assert matches_pattern(pattern, text) == bool(re.fullmatch(regex, text, re.DOTALL))


@given(TEXT_STRATEGY, st.sampled_from([";", " && ", " | ", "\n", " $(", " `", " > "]))
def test_allowed_command_cannot_chain_another_command(arguments, operator):
    rules = (mp.Rule("bash", "*", "deny"), mp.Rule("bash", "ls *", "allow"))
    assert (
        decide(mp.Tool("bash", "", PATH_SCHEMA), {"path": f"ls {arguments}{operator}make"}, rules) == "deny"
    )


@given(
    PERMISSION_RULES_STRATEGY,
    st.lists(st.lists(TOOL_CALL_STRATEGY, min_size=1, max_size=3), max_size=3),
    st.integers(1, 4),
)
def test_all_calls_get_ordered_results_and_only_allowed_calls_run(rules, steps, max_steps):
    executed_calls = []
    tools = {
        name: mp.Tool(name, "", PATH_SCHEMA, lambda path, name=name: executed_calls.append((name, path)))
        for name in TOOL_NAMES
    }
    layer, _ = make_scripted_layer(*[encode_turn(*calls) for calls in steps], FINAL_TURN)
    request = mp.Request("Go.", tools=tools.values(), permission=rules)
    messages = mp.unwrap(run_loop_sync(layer, request, max_steps=max_steps)).messages
    calls = [call for message in messages if message.role == "assistant" for call in message.tool_calls]
    results = [message for message in messages if message.role == "tool"]
    assert [call.id for call in calls] == [result.call_id for result in results]
    assert len(executed_calls) == sum(not result.is_error for result in results)
    assert all(
        path != 1 and decide(tools[name], {"path": path}, rules) == "allow" for name, path in executed_calls
    )
