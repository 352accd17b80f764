"""The provider and login listings of both clients."""

import asyncio
from inspect import isawaitable

import pytest

import modelport as mp


@pytest.fixture(params=[mp.LLM, mp.AsyncLLM])
def call_client(request):
    client = request.param(mp.layers.isolated(env={"GROQ_API_KEY": "key-groq"}))

    def call_method(method_name, *arguments, **options):
        result = getattr(client, method_name)(*arguments, **options)
        return asyncio.run(result) if isawaitable(result) else result

    return call_method


def test_listings_include_providers_without_credentials(call_client):
    assert {"groq", "anthropic"} <= set(call_client("list_all_providers").unwrap())
    env_vars_by_provider = {
        status.id: status.variable for status in call_client("list_provider_statuses").unwrap()
    }
    assert (env_vars_by_provider["groq"], env_vars_by_provider["anthropic"]) == ("GROQ_API_KEY", None)


def test_provider_id_is_normalized_or_not_found(call_client):
    assert call_client("resolve_provider_id", " Anthropic ").unwrap() == mp.ANTHROPIC
    assert isinstance(call_client("resolve_provider_id", "antropic").failure(), mp.ModelNotFound)


def test_imported_key_is_listed(call_client):
    assert call_client("list_logins").unwrap() == {}
    call_client("import_keys", {"anthropic": {"type": "api", "key": "key-anthropic"}}).unwrap()
    assert list(call_client("list_logins").unwrap()) == ["anthropic"]
