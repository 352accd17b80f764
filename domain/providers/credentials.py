"""The precedence of a provider's credentials."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final

from attrs import field, frozen

from ..auth.keys import normalize_api_key
from ..config.records import ProviderConfig
from ..jsonvalue import EMPTY_OBJECT, JsonObject
from ..model import Source
from ..record import Record
from .packages import get_provider_spec

# A key, or a function or command that returns one.
type KeySource = str | Callable[..., Any] | JsonObject
type KeySetting = KeySource | tuple[KeySource, ...]

MIN_SECRET_LENGTH: Final = 8
# Key variables that are commonly set for other purposes. They never select the default model.
GENERAL_PURPOSE_VARIABLES: Final = frozenset(
    {
        # Source hosting, model hubs, training and observability.
        *("GITHUB_TOKEN", "GITLAB_TOKEN", "HF_TOKEN", "MODELSCOPE_API_KEY", "CLARIFAI_PAT", "WANDB_API_KEY"),
        *("HELICONE_API_KEY", "TINKER_API_KEY", "BASETEN_API_KEY", "MODAL_PROXY_TOKEN", "PRIME_API_KEY"),
        # Cloud accounts.
        *("DATABRICKS_TOKEN", "CLOUDFLARE_API_TOKEN", "CLOUDFLARE_API_KEY", "DIGITALOCEAN_ACCESS_TOKEN"),
        *("HETZNER_API_KEY", "VULTR_API_KEY", "SCALEWAY_API_KEY", "OVHCLOUD_API_KEY", "STACKIT_API_KEY"),
        *("CRUSOE_API_KEY", "EVROC_API_KEY", "INFOMANIAK_API_KEY", "QINIU_API_KEY", "SALAD_CLOUD_API_KEY"),
        "AZURE_COGNITIVE_SERVICES_API_KEY",
        # Set for a local Ollama server, whereas the catalog assigns it to the hosted service.
        "OLLAMA_API_KEY",
        # Names that unrelated services also use.
        *("INFERENCE_API_KEY", "INFER_API_KEY", "CMD_API_KEY", "ECHO_API_KEY", "BEE_API_KEY", "AMD_API_KEY"),
        *("HYPER_API_KEY", "AMBIENT_API_KEY", "CORAL_API_KEY"),
    }
)
_SECRET_VARIABLE_PATTERN: Final = re.compile(r"(?i)(KEY|TOKEN|SECRET|PASSWORD|(^|_)PAT)(_?\d+)?$")
_SETTING_VARIABLE_PATTERN: Final = re.compile(
    r"(?i)_(ID|URL|HOST|ENDPOINT|REGION|LOCATION|PROJECT|ACCOUNT|NAME)$"
)


@frozen(eq=False, repr=False)
class Credential(Record):
    """The credential of a provider. `source` is `None` if there is none.

    `login` is the stored entry, in the format of `auth.json`, if that is the source. `variable` names the
    environment variable that supplied the key. `bearer` sends it as a bearer token on any package.
    """

    source: Source | None = None
    key: KeySetting | None = field(default=None, repr=False)
    login: JsonObject = field(default=EMPTY_OBJECT, repr=False)
    variable: str | None = None
    bearer: bool = False

    @property
    def metadata(self) -> JsonObject:
        """The settings that were stored with the login."""
        metadata = self.login.get("metadata")
        return metadata if isinstance(metadata, Mapping) else EMPTY_OBJECT


def is_secret_variable(name: str) -> bool:
    """Return whether a variable of this name contains a key rather than a setting."""
    return _SECRET_VARIABLE_PATTERN.search(name) is not None


def list_environment_secrets(env: Mapping[str, str]) -> set[str]:
    """Return the API keys in `env`, except those below `MIN_SECRET_LENGTH`, which could match other text."""
    values = (
        normalize_api_key(_remove_quotes(value)) for name, value in env.items() if is_secret_variable(name)
    )
    return {value for value in values if len(value) >= MIN_SECRET_LENGTH}


def list_key_variables(
    provider_id: str, catalog_variables: tuple[str, ...], config: ProviderConfig | None
) -> tuple[str, ...]:
    """Return the provider's key variables, including `catalog_variables`, in order of precedence."""
    spec = get_provider_spec(provider_id)
    variable_names = (
        (*catalog_variables, *spec.extra_key_variables)
        if config is None or config.env is None
        else config.env
    )
    variable_names = tuple(
        name for name in variable_names if not any(name in group for group in spec.cloud_variables)
    )
    secret_names = tuple(filter(is_secret_variable, dict.fromkeys(variable_names)))
    return secret_names or tuple(
        name for name in variable_names if not _SETTING_VARIABLE_PATTERN.search(name)
    )


def select_credential(
    provider_id: str,
    config: ProviderConfig | None,
    variables: tuple[str, ...],
    env: Mapping[str, str],
    login: JsonObject | None,
) -> Credential:
    """Select from, in order of precedence: a `config=` dict, the environment, a stored login, config files.

    A file's entry that sets both a URL and a key keeps that key, even an empty one: its host must not receive
    the environment's key for the provider's default host.
    """
    options = config.options if config else EMPTY_OBJECT
    api_key, token = _normalize_key(options.get("apiKey")), _normalize_key(options.get("authToken"))
    config_credential = (
        Credential("config", api_key or token, bearer=not api_key) if api_key or token else Credential()
    )
    if config and config.has_key_precedence:
        return config_credential
    for name in variables:
        if key := _normalize_key(env.get(name)):
            return Credential(
                "env", key, variable=name, bearer=name == get_provider_spec(provider_id).bearer_variable
            )
    if login is not None:
        stored_key = login.get("key") if login.get("type") == "api" else None
        key = _normalize_key(stored_key) if isinstance(stored_key, str) else None
        if key or login.get("type") != "api":
            return Credential("api", key, login)
    return config_credential


def _remove_quotes(value: str) -> str:
    """Remove the quotes of a `.env` file, which `docker run --env-file` keeps."""
    value = normalize_api_key(value)
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _normalize_key(value: object) -> KeySetting | None:
    if isinstance(value, str):
        return normalize_api_key(_remove_quotes(value)) or None
    if isinstance(value, (list, tuple)):
        return tuple(key for key in map(_normalize_key, value) if key and not isinstance(key, tuple)) or None
    return value if callable(value) or isinstance(value, Mapping) else None


def format_credential_hint(provider_id: str, variables: tuple[str, ...]) -> str:
    """Return a clause for error messages that names the variables to set or the command to run."""
    hints = [f"set {' or '.join(variables)}"] if variables else []
    if hint := get_provider_spec(provider_id).hint:
        hints.append(hint)
    return ", or ".join(hints) or f"set provider.{provider_id}.options.apiKey in the config"


def format_missing_key_message(provider_id: str, variables: tuple[str, ...]) -> str:
    """Return the error message for a provider that has no credential."""
    return (
        f"There is no credential for the provider {provider_id!r}. To add one, "
        f"{format_credential_hint(provider_id, variables)}, or run `modelport auth login {provider_id}`."
    )
