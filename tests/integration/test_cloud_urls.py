"""The URLs of Azure and Vertex, against aimock's routes."""

import pytest

import modelport as mp
from tests.support.providers import make_provider_layer


@pytest.mark.parametrize(
    ("model", "path", "options"),
    [
        ("azure/gpt-5.4", "", {}),
        ("azure/gpt-5.4", "", {"useCompletionUrls": True}),
        ("azure/gpt-5.4", "", {"useDeploymentBasedUrls": True}),
        ("azure/gpt-5.4", "/openai/deployments/prod/chat/completions?api-version=2024-10-21", {}),
        ("google-vertex/gemini-3.5-flash", "/v1/projects/p/locations/l/publishers/google", {}),
    ],
)
def test_server_accepts_each_base_url_format(aimock_url, model, path, options):
    provider = {"options": {"baseURL": aimock_url + path, "apiKey": "k", **options}}
    with mp.LLM(make_provider_layer(**{model.partition("/")[0]: provider}), model) as llm:
        assert mp.unwrap(llm.generate("think")).text == "Yes."
