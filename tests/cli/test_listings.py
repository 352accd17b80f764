import json

import pytest

import modelport as mp
from tests.cli.commands import PNG_BYTES, echo_prompt, invoke_cli
from tests.support.calls import API_KEY
from tests.support.server import Server

SAMPLE_CATALOG = {
    "openai": {
        "env": ["OPENAI_API_KEY"],
        "npm": "@ai-sdk/openai",
        "models": {
            "large": {
                "reasoning": True,
                "modalities": {"input": ["text", "image"]},
                "limit": {"context": 1_050_000, "output": 128_000},
                "cost": {"input": 2.5, "output": 10},
            },
            "small": {"limit": {"context": 8192}, "cost": {"input": 0.075, "output": 0.3}},
            "vectors": {"type": "embedding"},
        },
    },
    "acme": {"env": ["ACME_KEY"], "api": "https://acme.example", "models": {"x\x1b[2J\ny\u202e": {}}},
}


def make_layer(config=None, **env):
    return mp.layers.isolated(config=config, catalog=SAMPLE_CATALOG, env=env)


def test_models_lists_available_models_as_table():
    result = invoke_cli(make_layer(OPENAI_API_KEY=API_KEY), "models")
    assert result.stdout.splitlines() == [
        "MODEL         CONTEXT  OUTPUT  $/M IN  $/M OUT  CAN",
        "openai/large    1.05m    128k    2.50    10.00  tools,reasoning,image",
        "openai/small       8k       -   0.075     0.30  tools",
    ]
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("args", "names"),
    [
        (["SMALL"], ["small"]),
        (["--can", "Image", "--can", "reasoning"], ["large"]),
        (["--min-context", "1M"], ["large"]),
        (["--min-context", "8,192"], ["large", "small"]),
        (["--max-input-price", "3"], ["small", "large"]),
        (["--type", "embedding"], ["vectors"]),
        (["--type", "any", "-n", "2"], ["large", "small"]),
        (["-p", "ACME"], ["x\x1b[2J\ny\u202e"]),
        (["nothing"], []),
    ],
)
def test_models_applies_filters(args, names):
    result = invoke_cli(make_layer(OPENAI_API_KEY=API_KEY), "models", "--json", *args)
    assert [model["id"] for model in json.loads(result.stdout)] == names


@pytest.mark.parametrize(
    ("args", "status", "expected_message"),
    [
        (["--min-context", "1,5k"], 2, "200k"),
        (["--max-input-price", "x"], 2, "USD"),
        (["-p", "opnai"], 4, "openai"),
    ],
)
def test_invalid_filter_error_suggests_valid_value(args, status, expected_message):
    result = invoke_cli(make_layer(), "models", *args)
    assert (result.status, expected_message in result.stderr) == (status, True)


def test_models_without_key_lists_vendors_with_hint():
    result = invoke_cli(make_layer(), "models", "--json")
    assert [(record["model"], record["available"]) for record in json.loads(result.stdout)] == [
        ("openai/large", False),
        ("openai/small", False),
    ]
    assert "modelport providers" in result.stderr


def test_control_characters_in_catalog_names_are_escaped():
    assert (
        invoke_cli(make_layer(), "models", "--all")
        .stdout.splitlines()[1]
        .startswith("acme/x\\u001b[2J y\\u202e ")
    )


def test_providers_shows_source_or_hint_without_key():
    invalid_config = {"provider": {"mine": {"models": 5}}}
    result = invoke_cli(make_layer(invalid_config, ACME_KEY=API_KEY), "providers")
    rows = {line.split()[0]: line.split(None, 2)[1:] for line in result.stdout.splitlines()[1:]}
    assert (next(iter(rows)), rows["acme"]) == ("acme", ["ready", "from ACME_KEY"])
    assert (rows["openai"][0], "OPENAI_API_KEY" in rows["openai"][1]) == ("unset", True)
    assert (rows["mine"][0], "must be an object" in rows["mine"][1]) == ("unusable", True)
    json_output = invoke_cli(make_layer(ACME_KEY=API_KEY), "providers", "acme", "--json").stdout
    assert [(record["source"], record["state"]) for record in json.loads(json_output)] == [("env", "ready")]
    assert API_KEY not in result.stdout + result.stderr + json_output


@pytest.mark.parametrize(
    ("name", "entry", "expected_message"),
    [
        ("mine", {"protocol": "opnai"}, "protocol 'opnai' is unknown"),
        ("mine", {"protocol": "opnai", "options": {"baseURL": "http://127.0.0.1:9"}}, "'opnai' is unknown"),
        ("mine", {"options": {"apiKey": API_KEY}}, "it has no URL"),
        ("azure", {"options": {"apiKey": API_KEY}}, "requires AZURE_RESOURCE_NAME"),
    ],
)
def test_misconfigured_provider_is_reported_unusable(name, entry, expected_message):
    config = {"provider": {name: {**entry, "models": {"m": {}}}}}
    (status,) = json.loads(invoke_cli(mp.layers.isolated(config=config), "providers", name, "--json").stdout)
    assert (status["state"], expected_message in status["problem"]) == ("unusable", True)


def test_providers_shows_default_model_or_error():
    assert (
        "default model is openai/large." in invoke_cli(make_layer(OPENAI_API_KEY=API_KEY), "providers").stderr
    )
    result = invoke_cli(make_layer({"model": "openai/larje"}, OPENAI_API_KEY=API_KEY), "providers")
    assert "No model is the default. 'openai/larje' is not a known model" in result.stderr


def test_all_commands_print_config_warning():
    layer = make_layer({"provider": {"mine": {"models": 5}}}, OPENAI_API_KEY=API_KEY)
    result = invoke_cli(layer, "explain", "Hi")
    assert (result.status, result.stderr.count("Warning: "), "provider.mine.models" in result.stderr) == (
        0,
        1,
        True,
    )


def test_explain_prints_request_body_without_side_effects(tmp_path):
    conversation_path = tmp_path / "chat.json"
    with Server(echo_prompt) as server:
        invoke_cli(server, "run", "-c", conversation_path, "One")
        original_bytes, args = (
            conversation_path.read_bytes(),
            ["-c", conversation_path, "-s", "Be brief.", "--max-tokens", "9", "-q", "Two"],
        )
        explained_request = invoke_cli(server, "explain", *args, "--json", stdin=PNG_BYTES).rows[0]
        assert (len(server.requests), conversation_path.read_bytes()) == (1, original_bytes)
        invoke_cli(server, "run", *args, stdin=PNG_BYTES)
    assert (explained_request["url"], explained_request["body"]) == (
        f"{server.url}/v1/chat/completions",
        server.requests[1].json,
    )


@pytest.mark.parametrize("format_args", [[], ["--json"]])
def test_explain_masks_all_secrets(format_args):
    options = {"baseURL": "https://gw.example/v1?key=in-query", "headers": {"x-gateway-token": "in-header"}}
    servers_json = '[{"url": "https://u:in-url@m.example", "authorization_token": "in-body"}]'
    result = invoke_cli(
        make_layer({"provider": {"openai": {"options": options}}}, OPENAI_API_KEY=API_KEY),
        *(
            "explain",
            "-m",
            "openai/large",
            "--option",
            f"servers={servers_json}",
            f"My key is {API_KEY}.",
            *format_args,
        ),
    )
    assert "My key is ***." in result.stdout
    assert [
        secret
        for secret in (API_KEY, "in-query", "in-header", "in-url", "in-body")
        if secret in result.stdout
    ] == []


def test_explain_lists_changes_and_truncates_files():
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": API_KEY})
    args = ["-m", "anthropic/claude-sonnet-4-5", "--variant", "high", "-t", "0.2", "Hi"]
    stdout = invoke_cli(layer, "explain", *args, stdin=PNG_BYTES).stdout
    assert stdout.startswith("POST https://api.anthropic.com/v1/messages\n")
    assert "... (2,744 characters)" in stdout
    assert "temperature=0.2" in stdout.partition("Changes:\n")[2]
