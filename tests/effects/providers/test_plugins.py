import json
import os
import subprocess
from pathlib import Path

import pytest
from attrs import evolve
from returns.result import Success

import modelport as mp
from modelport.adapters.plugins.entry_points import EntryPointPlugins
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.adapters.plugins.install import install_plugin
from modelport.domain.catalog.index import build_catalog
from modelport.domain.providers.packages import Package
from modelport.effects.auth.authorizers import FixedHeaderAuthorizer
from modelport.effects.plugin import Loaded
from tests.support.calls import encode_sse
from tests.support.plugin_environment import build_wheel, create_offline_venv
from tests.support.providers import (
    get_prepare_error,
    get_provider_sources,
    make_provider_layer,
    prepare_request,
)
from tests.support.server import Server, respond_with_chunks

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "plugin"
WATSONX_CATALOG = {"watsonx": {"npm": "watsonx-ai-provider", "env": ["WX_KEY"], "models": {"m": {}}}}
INSTALL_AND_GENERATE_SCRIPT = """
import json, sys
import modelport as mp
config, opt_in_config = json.loads(sys.argv[1]), {"install_plugins": True}
initial_error = mp.LLM(mp.layers.live(config)).model("acme/anvil-1").failure()
reply = mp.unwrap(mp.LLM(mp.layers.live(config | opt_in_config), "acme/anvil-1").generate("Hello"))
print(json.dumps([initial_error.kind, reply.text, str(reply.cost)]))
"""


def make_plugin_layer(layer, *plugins):
    return evolve(layer, plugins=FixedPlugins(plugins))


def declare_entry_point(directory, module_name, source_code):
    (directory / f"{module_name}.py").write_text(source_code)
    (dist_info_directory := directory / f"{module_name}-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text(f"Name: {module_name}\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text(
        f"[modelport.providers]\n{module_name} = {module_name}:PLUGIN\n"
    )


def test_example_plugin_builds_installs_on_request_and_runs(tmp_path):
    wheel_path = build_wheel(EXAMPLE_PATH, tmp_path)
    python_path, env = create_offline_venv(tmp_path)
    env |= {"ACME_API_KEY": "acme-key", "ACME_TEAM": "a&b"}
    with Server(
        respond_with_chunks(encode_sse({"say": "Meep "}, {"say": "meep"}, {"read": 3, "wrote": 5}))
    ) as server:
        config = {
            "plugin": ["opencode-some-npm-package", f"modelport-acme @ {wheel_path.as_uri()}"],
            "provider": {"acme": {"options": {"baseURL": server.url}, "whitelist": ["anvil-1"]}},
        }
        command = [
            python_path,
            "-c",
            INSTALL_AND_GENERATE_SCRIPT,
            json.dumps(config),
        ]
        process = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == ["init_error", "Meep meep", "0.000013"]
    sent_request = server.requests[-1]
    assert (sent_request.path, sent_request.headers["x-acme-key"]) == ("/talk?team=a%26b", "acme-key")
    assert sent_request.json == {
        "model": "anvil-1",
        "rules": ["Sign as Acme."],
        "lines": [{"by": "user", "text": "Hello"}],
    }


def test_unbundled_package_returns_install_hint_until_plugin_is_added():
    layer = make_provider_layer({"WX_KEY": "k"}, catalog=WATSONX_CATALOG)
    assert get_provider_sources(layer) == {"watsonx": "env"}
    assert "pip install" in get_prepare_error(layer, "watsonx/m", mp.InitError)
    plugin = mp.Plugin(name="wx", packages={"watsonx-ai-provider": Package(url="https://wx.example/v1")})
    assert (
        prepare_request(make_plugin_layer(layer, plugin), "watsonx/m").url
        == "https://wx.example/v1/chat/completions"
    )


def test_plugin_loader_overrides_builtin_loader():
    async def load_route(context):
        route = evolve(context.route, base_url="https://mine.example")
        return Success(Loaded(route, FixedHeaderAuthorizer({"x-pass": context.credential.key}, ("k",))))

    layer = make_plugin_layer(
        make_provider_layer({"AZURE_API_KEY": "k"}), mp.Plugin(name="p", loaders={"azure": load_route})
    )
    request = prepare_request(layer, "azure/gpt-5.4")
    assert (request.url, request.headers["x-pass"]) == ("https://mine.example/responses", "k")


def test_plugin_discovery_replaces_catalog_models_and_runs_once():
    received_tokens = []

    async def discover_models(context, catalog):
        received_tokens.append(context.credential.login["access"])
        return Success(build_catalog({"p": {"api": "https://p.example", "models": {"granted": {}}}}))

    catalog = {"p": {"api": "https://p.example", "models": {"listed": {}}}}
    login = {"type": "oauth", "access": "a", "refresh": "r", "expires": 0}
    plugin = mp.Plugin(name="p", logins={"p": []}, discoveries={"p": discover_models})
    with mp.LLM(make_plugin_layer(make_provider_layer(logins={"p": login}, catalog=catalog), plugin)) as llm:
        assert mp.unwrap(llm.model("p/granted")).id == "granted"
        assert list(mp.unwrap(llm.providers())["p"].models) == ["granted"]
    assert received_tokens == ["a"]


async def raise_key_error(context):
    raise KeyError(context.credential.key)


async def return_unwrapped_route(context):
    return context.route


@pytest.mark.parametrize("loader", [raise_key_error, return_unwrapped_route])
def test_failing_loader_affects_only_its_provider(loader):
    env = {"GROQ_API_KEY": "hidden", "OPENAI_API_KEY": "k"}
    layer = make_plugin_layer(make_provider_layer(env), mp.Plugin(name="p", loaders={"groq": loader}))
    assert "hidden" not in get_prepare_error(layer, "groq/openai/gpt-oss-120b", mp.InitError)
    assert prepare_request(layer, "openai/gpt-5").headers["authorization"] == "Bearer k"


def test_plugin_load_failure_is_included_in_related_errors(tmp_path, monkeypatch):
    declare_entry_point(tmp_path, "valid_plugin", "import modelport\nPLUGIN = modelport.Plugin(name='valid')")
    declare_entry_point(
        tmp_path, "invalid_plugin", "import modelport\nPLUGIN = modelport.Plugin(name='invalid', codecs=[1])"
    )
    declare_entry_point(tmp_path, "non_plugin", "PLUGIN = 7")
    monkeypatch.syspath_prepend(tmp_path)
    assert [plugin.name for plugin in EntryPointPlugins({}).load().plugins] == ["valid"]
    assert EntryPointPlugins({"MODELPORT_DISABLE_PLUGINS": "1"}).load().plugins == ()
    layer = evolve(
        make_provider_layer({"WX_KEY": "k"}, catalog=WATSONX_CATALOG), plugins=EntryPointPlugins({})
    )
    message = get_prepare_error(layer, "watsonx/m", mp.InitError)
    assert "'invalid_plugin' failed to load" in message
    assert "'non_plugin'" in message


@pytest.mark.parametrize("requirement", ["", "--index-url=https://other.example", "a\nb"])
def test_invalid_requirement_is_not_installed(requirement):
    assert "is not a package" in str(install_plugin(requirement).failure())


def test_failed_install_error_includes_installer_output(tmp_path):
    env = {**os.environ, "UV_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    error = install_plugin(str(tmp_path / "absent-1-py3-none-any.whl"), env).failure()
    assert "Installer output" in str(error)
