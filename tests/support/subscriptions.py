"""Fixed catalog entries for Copilot and GitLab, independent of snapshot updates."""

from .providers import make_provider_layer

_MODEL_ENTRY = {"reasoning": True, "modalities": {"input": ["text", "image"]}, "limit": {"output": 64000}}
_CLAUDE_PROVIDER_ENTRY = {"npm": "@ai-sdk/anthropic", "api": "https://api.githubcopilot.com/v1"}
_DUO_MODEL_SUFFIXES = (
    "sonnet-4-5",
    "opus-4-6",
    "fable-5-1",
    "gpt-5-1",
    "gpt-5-mini",
    "gpt-5-4-nano",
    "gpt-5-2-codex",
)
SUBSCRIPTION_CATALOG = {
    "github-copilot": {
        "env": ["GITHUB_TOKEN"],
        "api": "https://api.githubcopilot.com",
        "models": {
            **dict.fromkeys(("gpt-5-mini", "gpt-5.4", "gemini-3.5-flash"), _MODEL_ENTRY),
            "claude-sonnet-4.6": {**_MODEL_ENTRY, "provider": _CLAUDE_PROVIDER_ENTRY},
        },
    },
    "gitlab": {
        "env": ["GITLAB_TOKEN"],
        "npm": "gitlab-ai-provider",
        "models": {
            f"duo-chat-{name}": _MODEL_ENTRY for name in (*_DUO_MODEL_SUFFIXES, "gpt-5-6-sol", "gpt-6-1-sol")
        },
    },
    "openai": {"env": ["OPENAI_API_KEY"], "npm": "@ai-sdk/openai", "models": {"gpt-5": _MODEL_ENTRY}},
}


def make_subscription_layer(env=None, **layer_options):
    return make_provider_layer(env, catalog=SUBSCRIPTION_CATALOG, **layer_options)
