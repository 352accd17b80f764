"""The built-in providers as a plugin. A provider's module is imported on first use."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from ...domain.providers.packages import PACKAGES_BY_NAME
from ..plugin import Plugin
lazy from .azure import load_azure
lazy from .bedrock import load_bedrock
lazy from .cloudflare import load_cloudflare
lazy from .copilot import LOGIN_METHODS as COPILOT_LOGINS, discover_copilot_models, load_copilot
lazy from .gitlab import LOGIN_METHODS as GITLAB_LOGINS, load_gitlab
lazy from .vertex import load_vertex


class LazyLoginMethods(Sequence[Any]):
    """A sequence of login methods that calls `get_methods` on access, to defer their import."""

    def __init__(self, get_methods: Callable[[], Sequence[Any]]) -> None:
        self._get_methods = get_methods

    def __getitem__(self, index: Any) -> Any:
        return self._get_methods()[index]

    def __len__(self) -> int:
        return len(self._get_methods())


# Reading a lazy name imports its module, so each name is wrapped in a lambda.
BUILTIN_PLUGIN: Final = Plugin(
    name="modelport",
    packages=PACKAGES_BY_NAME,
    loaders={
        "amazon-bedrock": lambda context: load_bedrock(context),
        "azure": lambda context: load_azure(context),
        "azure-cognitive-services": lambda context: load_azure(context),
        "cloudflare-ai-gateway": lambda context: load_cloudflare(context),
        "github-copilot": lambda context: load_copilot(context),
        "gitlab": lambda context: load_gitlab(context),
        "google-vertex": lambda context: load_vertex(context),
        "google-vertex-anthropic": lambda context: load_vertex(context),
    },
    logins={
        "github-copilot": LazyLoginMethods(lambda: COPILOT_LOGINS),
        "gitlab": LazyLoginMethods(lambda: GITLAB_LOGINS),
    },
    discoveries={"github-copilot": lambda context, catalog: discover_copilot_models(context, catalog)},
)
