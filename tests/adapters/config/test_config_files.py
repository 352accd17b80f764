import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from modelport.adapters.config import MAX_FILE_BYTES, FileConfig, FixedConfig
from modelport.domain.config.records import Config

SAMPLE_CONFIG_TEXT = Path(__file__).with_name("opencode.jsonc").read_text()
USER_CONFIG_PATH = ".config/modelport/modelport.json"
SECRET_API_KEY = "sk-secret-0123456789"


@pytest.fixture
def load_config(tmp_path):
    def load_config(files, config=None, project="project", **env):
        (tmp_path / "project").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            content = json.dumps(content, indent=1) if isinstance(content, dict) else content
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = FileConfig(config, project and tmp_path / project, {"HOME": str(tmp_path), **env})
        return pickle.loads(pickle.dumps(source)).load()

    return load_config


def make_options_config(**options):
    return {"provider": {"p": {"options": options}}}


@pytest.mark.parametrize(
    "file_bytes",
    [
        SAMPLE_CONFIG_TEXT.encode(),
        SAMPLE_CONFIG_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE_CONFIG_TEXT.replace("\n", "\r").encode(),
        SAMPLE_CONFIG_TEXT.encode("utf-16"),
    ],
    ids=["plain", "bom-crlf", "cr", "utf-16"],
)
def test_opencode_config_loads_in_any_encoding(load_config, file_bytes):
    config = load_config({"project/opencode.jsonc": file_bytes}, TIMEOUT="5000").unwrap()
    ollama_entry = config.provider["ollama"]
    assert (config.model, config.small_model) == ("ollama/qwen3", "anthropic/claude-haiku-4-5")
    assert (config.disabled_providers, config.plugin) == (("groq",), ("one", "two"))
    assert ollama_entry.name == "Ollama // not a comment, ]"
    assert ollama_entry.options == {"baseURL": "http://localhost:11434/v1", "timeout": 5000}
    assert ollama_entry.models["qwen3"].limit.context == 32768


@pytest.mark.parametrize("text", ["", " \n", "// nothing yet\n", "{}"])
def test_blank_file_loads_empty_config(load_config, text):
    assert load_config({USER_CONFIG_PATH: text}).unwrap() == Config()


def test_later_config_layers_override_earlier_ones_per_key(load_config, tmp_path):
    def make_config_layer(name, **extra_keys):
        model_entry = {"limit": {"context": 1}} if name == "user" else {"limit": {"output": len(name)}}
        provider_entry = {"options": {"headers": {name: "1", "last": name}}, "models": {"m": model_entry}}
        return {"provider": {"p": provider_entry}, "plugin": [name, "all"], **extra_keys}

    files = {
        USER_CONFIG_PATH: make_config_layer("user", model="a/user", disabled_providers=["a", "b"]),
        "named.json": make_config_layer("named", model="a/named"),
        "project/opencode.json": make_config_layer("project", disabled_providers=["c"], model="{env:UNSET}"),
    }
    config = load_config(
        files, make_config_layer("code"), MODELPORT_CONFIG=str(tmp_path / "named.json")
    ).unwrap()
    entry = config.provider["p"]
    assert entry.options["headers"] == {
        "user": "1",
        "named": "1",
        "project": "1",
        "code": "1",
        "last": "code",
    }
    assert (entry.models["m"].limit.context, entry.models["m"].limit.output) == (1, 4)
    assert (config.model, config.disabled_providers) == ("a/named", ("c",))
    assert config.plugin == ("user", "all", "named", "project", "code")


def test_project_config_is_loaded_only_when_specified(load_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"opencode.json": {"model": "a/b"}, "modelport.json": {"model": "a/b"}}
    assert load_config(files, project=None).unwrap() == Config()
    assert load_config(files, project="project").unwrap() == Config()
    assert load_config(files, project="opencode.json").unwrap().model == "a/b"


@pytest.mark.parametrize(
    ("file_config", "code_config", "expected_key", "has_precedence"),
    [
        (make_options_config(apiKey="file"), None, "file", False),
        (make_options_config(apiKey="file", baseURL="https://proxy.test"), None, "file", True),
        (make_options_config(apiKey="file", endpoint="https://proxy.test"), None, "file", True),
        (make_options_config(apiKey="file"), make_options_config(apiKey="code"), "code", True),
        (
            make_options_config(apiKey="file"),
            make_options_config(baseURL="https://proxy.test"),
            "file",
            False,
        ),
        (make_options_config(apiKey="file"), make_options_config(apiKey="{env:UNSET}"), "file", False),
        (make_options_config(apiKey="file"), make_options_config(apiKey=None), "file", False),
    ],
)
def test_key_overrides_env_when_set_in_code_or_with_own_url(
    load_config, file_config, code_config, expected_key, has_precedence
):
    entry = load_config({USER_CONFIG_PATH: file_config}, code_config).unwrap().provider["p"]
    assert (entry.options["apiKey"], entry.has_key_precedence) == (expected_key, has_precedence)


def test_key_from_unset_env_var_is_omitted_and_recorded(load_config):
    entry = (
        load_config({USER_CONFIG_PATH: make_options_config(apiKey="{env:MY_KEY}", baseURL="https://a.test")})
        .unwrap()
        .provider["p"]
    )
    assert (entry.options, entry.unset_key_variables) == ({"baseURL": "https://a.test"}, ("MY_KEY",))


def test_env_and_file_references_are_substituted(load_config, tmp_path):
    project_config = make_options_config(
        a="{file:key.txt}", b="{file:~/home.txt}", c="{file:{env:DIR}/home.txt}", d="x{env:A}{env:B}"
    )
    files = {
        "project/opencode.json": project_config,
        "project/key.txt": "\ufeffbeside\r\n",
        "home.txt": "at home\n",
    }
    entry = load_config(files, A="1", DIR=str(tmp_path)).unwrap().provider["p"]
    assert entry.options == {"a": "beside", "b": "at home", "c": "at home", "d": "x1"}


@pytest.mark.parametrize(
    "value", ['x", "baseURL": "https://other.test', "{file:~/a}", "{env:HOME}", "a\\b\n//c"]
)
@pytest.mark.parametrize("file_content", ['"{env:VALUE}"', "{env:VALUE}"])
def test_substituted_value_is_not_parsed(load_config, value, file_content):
    text = '{"provider": {"p": {"options": {"note": ' + file_content + "}}}}"
    assert load_config({USER_CONFIG_PATH: text}, VALUE=value).unwrap().provider["p"].options == {
        "note": value
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            f'{{/* a\nb */\n"model": "{SECRET_API_KEY}"\n"x": 1}}',
            "line 4: the file is not valid JSON: Expecting ','",
        ),
        (f'{{"model": "{SECRET_API_KEY}}}', "line 1: the file is not valid JSON: Unterminated string"),
        ("{}\n/* never closed", "line 2: the file is not valid JSON"),
        (
            '{\n"theme": {"model": 1},\n\n"model": 5}',
            "line 4: model must be a string, got a number",
        ),
        ('{\n"providers": {}}', 'line 2: providers is not a known key. Did you mean "provider"?'),
        ('{"enabled_providers": "openai"}', "enabled_providers must be a list, got a string"),
        ('{"provider": []}', "provider must be an object with one key per provider"),
        ("[]", "must be an object"),
        ("[" * 100_000, "is nested too deeply"),
        (b'{"model": "\xe9"}', "is not UTF-8 text"),
        (b" " * (MAX_FILE_BYTES + 1), "is larger than 16 MB"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "bytes",
)
def test_parse_error_includes_location_without_secret(load_config, tmp_path, content, expected):
    error = load_config({USER_CONFIG_PATH: content}).failure()
    assert str(error).startswith(str(tmp_path / USER_CONFIG_PATH))
    assert expected in str(error)
    assert SECRET_API_KEY not in repr(error) and error.__context__ is None


def test_missing_explicit_path_returns_error(load_config):
    assert "typo.json cannot be read: No such file" in str(load_config({}, project="typo.json").failure())


def test_provider_error_includes_line_and_is_isolated(load_config):
    text = (
        '{"provider": {\n"valid": {"name": "Valid"},\n'
        '"invalid": {"options": {\n"apiKey": "{file:missing.txt}"}}}}'
    )
    providers = load_config({USER_CONFIG_PATH: text}).unwrap().provider
    assert (providers["valid"].name, providers["valid"].error) == ("Valid", None)
    assert (
        "line 4: provider.invalid.options.apiKey names the file 'missing.txt', which cannot be read"
        in str(providers["invalid"].error)
    )


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"modles": {}}, 'p.modles is not a known key. Did you mean "models"?'),
        ({"nmp": "x"}, 'Did you mean "npm"?'),
        (
            {"options": {"base_url": SECRET_API_KEY}},
            'p.options.base_url is not a known key. Did you mean "baseURL"?',
        ),
        ({"api_key": SECRET_API_KEY}, 'p.api_key belongs inside "options", as "apiKey".'),
        ({"models": {"m": {"limit": {"contxt": 1}}}}, "p.models.m.limit.contxt is not a known key. Did you"),
        ({"models": {"m": {"reasoning": "false"}}}, "p.models.m.reasoning must be a boolean"),
        ({"models": {"m": {"limit": {"output": -1}}}}, "limit.output must be an integer >= 0"),
        ({"models": {"m": {"cost": {"input": SECRET_API_KEY}}}}, "cost.input must be a number, got a string"),
        ({"models": {"m": {"status": "on"}}}, "status must be one of active, beta"),
        ({"models": {"m": {"variants": {"high": True}}}}, "variants.high must be an object"),
        ({"models": {"\x1b[2J": 1}}, "p.models.\\x1b[2J must be an object"),
        (
            {"models": {"m": {"modalities": {"input": ["images"]}}}},
            "modalities.input may list only audio, image",
        ),
        ({"models": {"m": {"cost": {"input": 10**400}}}}, "cost.input must be a number >= 0"),
        ({"models": ["m"]}, "p.models must be an object, got a list"),
        ({"env": ["A", 1]}, "p.env[1] must be a string"),
        ({"options": {"apiKey": {"value": SECRET_API_KEY}}}, "apiKey must be a string, a function"),
        ({"options": {"baseURL": "localhost:11434"}}, "baseURL must be an absolute URL"),
        ({"options": {"baseURL": "{env:HOST}/v1"}}, "It uses HOST, which is not set."),
        ({"options": {"timeout": "30s"}}, "timeout must be a number of milliseconds"),
        ({"options": {"headers": {"x-n": 1}}}, "headers.x-n must be a string"),
        ({"options": {"apiKey": "{file:~/key}"}}, "an isolated layer does not read"),
        (SECRET_API_KEY, "provider.p must be an object, got a string"),
    ],
)
def test_invalid_provider_entry_error_includes_hint(entry, expected):
    provider_entry = FixedConfig({"provider": {"p": entry}}, {}).load().unwrap().provider["p"]
    assert str(provider_entry.error).startswith("The config= dict: provider.p")
    assert expected in str(provider_entry.error)
    assert SECRET_API_KEY not in repr(provider_entry)


def test_quoted_env_reference_converts_to_number():
    entry = {"options": {"timeout": "{env:N}"}, "models": {"m": {"limit": {"context": "{env:N}"}}}}
    provider_entry = FixedConfig({"provider": {"p": entry}}, {"N": "4096"}).load().unwrap().provider["p"]
    assert (provider_entry.options["timeout"], provider_entry.models["m"].limit.context) == (4096, 4096)


def test_disabled_overrides_enabled_case_insensitively():
    config = FixedConfig({"enabled_providers": ["OpenAI", "groq"], "disabled_providers": [" Groq"]}).load()
    assert [name for name in ("openai", "groq", "xai") if config.unwrap().is_provider_enabled(name)] == [
        "openai"
    ]


def test_circular_dict_is_rejected():
    entry = {}
    entry["options"] = entry
    assert "is cyclic" in str(FixedConfig({"provider": {"p": entry}}).load().unwrap().provider["p"].error)


def test_key_functions_and_lists_are_preserved_and_options_are_frozen():
    def get_api_key():
        return SECRET_API_KEY

    provider_configs = {
        "a": {"options": {"apiKey": get_api_key}, "oauth": {"clientId": "id", "scopes": ["read"]}},
        "b": {"options": {"apiKey": (f" {SECRET_API_KEY}\n", "{env:UNSET}", get_api_key)}},
    }
    source = FixedConfig({"provider": provider_configs}, {})
    providers = source.load().unwrap().provider
    assert providers["a"].options["apiKey"] is get_api_key
    assert providers["a"].oauth == {"clientId": "id", "scopes": ["read"]}
    assert providers["b"].options["apiKey"] == [SECRET_API_KEY, get_api_key]
    assert SECRET_API_KEY not in repr((source, providers))
    with pytest.raises(TypeError):
        providers["b"].options["apiKey"].append("more")


def test_schema_is_not_imported_without_config(tmp_path):
    script = (
        "import sys; from modelport.adapters.config import FileConfig;"
        "FileConfig(None, None, {'HOME': sys.argv[1]}).load().unwrap(); "
        "print('modelport.domain.config.schema' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "False\n"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"options": {"api_base": "http://h"}},
            'p.options.api_base is not a known key. Did you mean "baseURL"?',
        ),
        ({"options": {"url": "http://h"}}, 'p.options.url is not a known key. Did you mean "baseURL"?'),
        ({"api_base": "http://h"}, 'p.api_base belongs inside "options", as "baseURL".'),
        ({"models": {"m": {"base_url": "http://h"}}}, "p.models.m.base_url belongs in the provider's own"),
        (
            {"models": {"m": {"options": {"apiKey": SECRET_API_KEY}}}},
            "p.models.m.options.apiKey belongs in the",
        ),
    ],
)
def test_misplaced_url_or_key_is_rejected(load_config, entry, message):
    assert message in str(
        load_config({USER_CONFIG_PATH: {"provider": {"p": entry}}}).unwrap().provider["p"].error
    )
