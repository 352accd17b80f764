"""`modelport check` against real servers."""

import json

from tests.cli.commands import invoke_cli
from tests.support.real_servers import make_layer, make_provider_config


def get_probe_statuses(protocol, url, tmp_path, *probe_names):
    layer = make_layer(server=make_provider_config(protocol, url, {"smol": {}}))
    options = [f"--only={name}" for name in probe_names]
    result = invoke_cli(
        layer, "check", "server/smol", "--json", "--recording", tmp_path / "check.json", *options
    )
    return {
        probe["name"]: probe["detail"] or probe["status"] for probe in json.loads(result.stdout)["probes"]
    }


def test_llama_passes_text_probes(llama_url, tmp_path):
    probe_names = ("text", "streaming")
    assert get_probe_statuses("openai-chat", f"{llama_url}/v1", tmp_path, *probe_names) == dict.fromkeys(
        probe_names, "pass"
    )


def test_aimock_passes_tool_probe(aimock_url, tmp_path):
    assert get_probe_statuses("gemini", f"{aimock_url}/v1beta", tmp_path, "tools") == {"tools": "pass"}
