"""The merged and validated config."""

from collections.abc import Mapping
from typing import Any

from attrs import field, frozen
from msgspec.structs import force_setattr

from ..catalog.entries import ModelEntry
from ..errors import InitError
from ..ids import ModelID, ProviderID
from ..jsonvalue import EMPTY_OBJECT, JsonObject, RedactedStruct, freeze_object
from ..record import Record
from ..tools.permissions import Rule
from .parse import ConfigDocument


class ProviderCommonFields(RedactedStruct, frozen=True):
    """The provider keys that have the same type before and after merging. `None` is unset."""

    name: str | None = None
    env: tuple[str, ...] | None = None
    npm: str | None = None
    protocol: str | None = None
    api: str | None = None
    whitelist: tuple[str, ...] | None = None
    dialect: dict[str, Any] | None = None


class ProviderConfig(ProviderCommonFields, frozen=True):
    """One entry under `provider`.

    `options["apiKey"]` is a string, a list of strings or a function, and is absent if it resolved to empty.
    `has_key_precedence` means that it, or `authToken`, overrides the environment and stored logins: its
    source is the `config=` dict, or a file that also sets a URL. `unset_key_variables` are the unset
    `{env:...}` variables of the key, and `unset_url_variables` those of a URL.
    An entry with an `error` has no other value, and its provider must not be called.
    """

    blacklist: tuple[str, ...] = ()
    models: Mapping[ModelID, ModelEntry] = {}
    options: JsonObject = EMPTY_OBJECT
    oauth: JsonObject = EMPTY_OBJECT
    has_key_precedence: bool = False
    unset_key_variables: tuple[str, ...] = ()
    unset_url_variables: tuple[str, ...] = ()
    error: InitError | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "options", freeze_object(self.options))
        force_setattr(self, "oauth", freeze_object(self.oauth))

    @property
    def own_url(self) -> str:
        """The base URL that the user configured, if any. `endpoint` is Bedrock's name for it."""
        endpoint = self.options.get("endpoint")
        is_url = isinstance(endpoint, str) and "://" in endpoint
        return str(endpoint if is_url else self.options.get("baseURL") or self.api or "").strip()

    @property
    def has_model_urls(self) -> bool:
        """Whether any model overrides the provider's URL."""
        return any(model.provider and model.provider.api for model in self.models.values())

    @property
    def expects_credential(self) -> bool:
        """Whether the entry specifies an empty key or a login, in which case its server requires a key."""
        return bool(self.unset_key_variables or self.oauth)


@frozen(eq=False, repr=False)
class Config(Record):
    """The merged config. `install_plugins` allows installing a missing provider package at run time."""

    model: str | None = None
    small_model: str | None = None
    enabled_providers: tuple[str, ...] | None = None
    disabled_providers: tuple[str, ...] = ()
    plugin: tuple[str, ...] = ()
    install_plugins: bool = False
    permission: tuple[Rule, ...] = ()
    tools: tuple[Rule, ...] = ()
    provider: Mapping[ProviderID, ProviderConfig] = field(factory=dict)
    # The documents that have an `mcp` key, which `resolve_mcp_server` validates on request.
    mcp_documents: tuple[ConfigDocument, ...] = field(default=(), repr=False, eq=False)

    @property
    def has_filter_lists(self) -> bool:
        """Whether any block list or allow list has an entry."""
        has_model_lists = any(entry.blacklist or entry.whitelist for entry in self.provider.values())
        return bool(has_model_lists or self.disabled_providers or self.enabled_providers)

    def is_provider_enabled(self, provider: str) -> bool:
        """Return whether `provider` is enabled, ignoring case. `disabled_providers` takes precedence."""
        is_enabled = self.enabled_providers is None or _is_listed(self.enabled_providers, provider)
        return is_enabled and not _is_listed(self.disabled_providers, provider)


def _is_listed(provider_names: tuple[str, ...], provider: str) -> bool:
    return any(name.strip().lower() == provider.lower() for name in provider_names)


def is_flag_enabled(env: Mapping[str, str], name: str) -> bool:
    """Return whether the variable `name` is set to a value other than 0, false, no or off."""
    return env.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")
