from urllib.parse import parse_qsl, urlsplit

from hypothesis import given, strategies as st

from modelport.domain.auth.oauth import OAuthClient, build_authorization_url, is_secure_url, parse_redirect
from modelport.domain.auth.tokens import (
    compute_refresh_time,
    describe_credential_type,
    parse_access_token,
    sanitize_server_message,
)
from modelport.domain.catalog.index import build_catalog
from modelport.domain.catalog.models import build_models
from modelport.domain.providers.copilot import build_account_catalog, parse_hosts
from modelport.domain.providers.gitlab import parse_instance_url

SCALAR_STRATEGY = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JSON_VALUE_STRATEGY = (
    SCALAR_STRATEGY
    | st.lists(SCALAR_STRATEGY, max_size=2)
    | st.dictionaries(st.text(max_size=2), SCALAR_STRATEGY, max_size=2)
)
URL_STRATEGY = st.lists(st.sampled_from(["http://", "https://", "a.b", "localhost", *"@:/?#[]\\ 9é."])).map(
    "".join
)


def make_untyped_dict_strategy(*optional_keys, **required_strategies):
    return st.fixed_dictionaries(
        required_strategies, optional=dict.fromkeys(optional_keys, JSON_VALUE_STRATEGY)
    )


@given(st.floats(0, 2e9), st.floats(0.01, 1e8))
def test_refresh_time_is_between_issue_and_expiry(issued_at, lifetime_s):
    assert issued_at < compute_refresh_time(issued_at, issued_at + lifetime_s) < issued_at + lifetime_s


@given(
    make_untyped_dict_strategy(
        "access", "refresh", "expires", "issued", "key", type=st.sampled_from(["api", "oauth"])
    )
)
def test_any_login_entry_has_description_and_refresh_time_not_after_expiry(login_entry):
    assert (
        describe_credential_type(login_entry, 0)
        and parse_access_token(login_entry).refresh_at <= parse_access_token(login_entry).expires_at
    )


@given(URL_STRATEGY)
def test_instance_url_is_rejected_or_safe(input_url):
    assert (hosts := parse_hosts(input_url)) is None or is_secure_url(hosts.site_url)
    assert (url := parse_instance_url(input_url)) is None or is_secure_url(url)


@given(
    st.text(min_size=1), st.dictionaries(st.sampled_from(["state", "redirect_uri", "audience"]), st.text())
)
def test_config_values_are_escaped_in_authorization_url(scope, params):
    client = OAuthClient(
        client_id="c", token_url="", authorization_url="https://a/b?c=d", scope=scope, params=params
    )
    query = dict(parse_qsl(urlsplit(build_authorization_url(client, "http://r", "s", "v")).query))
    assert query.items() >= {"c": "d", "scope": scope, "state": "s", "redirect_uri": "http://r"}.items()


@given(st.text())
def test_redirect_without_state_is_ignored(query_suffix):
    assert parse_redirect(f"/callback?code=c&{query_suffix}", "f" * 64) is None


@given(st.text())
def test_sanitized_server_message_is_printable(text):
    assert sanitize_server_message(text).isprintable()


@given(
    make_untyped_dict_strategy("name", "billing", "supported_endpoints", "policy"),
    make_untyped_dict_strategy(
        "vision", "max_context_window_tokens", max_output_tokens=st.just(9), max_prompt_tokens=st.just(9)
    ),
    make_untyped_dict_strategy("vision", "reasoning_effort", "max_thinking_budget", tool_calls=st.booleans()),
)
def test_malformed_fields_do_not_drop_usable_copilot_model(fields, limits, supported_features):
    model_json = {
        "id": "m",
        "model_picker_enabled": True,
        "capabilities": {"limits": limits, "supports": supported_features},
    }
    catalog = build_account_catalog([model_json | fields], "p", build_catalog({"p": {"models": {}}}))
    assert build_models("p", catalog)["m"].limit.output == 9
