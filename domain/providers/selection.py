"""Model selection: the default model, the small model, search and suggestions."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Final

from attrs import evolve, field, frozen

from ..catalog.index import Catalog
from ..catalog.models import ProviderModels, contains_search_terms
from ..errors import AuthError, InvalidRequest, ModelportError
from ..ids import AMAZON_BEDROCK, GITHUB_COPILOT, LOCAL, ModelID, ModelRef, ProviderID
from ..jsonvalue import freeze_strings
from ..model import MODALITIES, Model, Provider
from ..suggest import (
    LOOSE_SIMILARITY_CUTOFF,
    MEDIUM_SIMILARITY_CUTOFF,
    STRICT_SIMILARITY_CUTOFF,
    suggest_names,
)
from .bedrock import PROFILE_PREFIX_PATTERN
from .credentials import format_missing_key_message
from .packages import get_provider_spec, normalize_package_name
from .state import (
    DEFAULT_LOCAL_MODEL,
    LOCAL_INSTALL_COMMAND,
    ProviderState,
    filter_available_providers,
    find_model,
)

type ProvidersById = Mapping[ProviderID, Provider]

_PREFERRED_FAMILY_PATTERNS: Final = tuple(
    map(re.compile, (r"gpt-5(?!\d)", r"claude-sonnet-4(?!\d)", r"gemini-3(\.\d+)?-pro"))
)
_SMALL_FAMILIES: Final = ("gemini-flash", "gpt-nano", "claude-haiku")
_SMALL_FAMILIES_BY_PROVIDER: Final[Mapping[str, tuple[str, ...]]] = {
    GITHUB_COPILOT: ("gpt-mini", *_SMALL_FAMILIES),
    "opencode": ("gpt-nano",),
    "opencode-go": ("gpt-nano",),
    # Azure has only the deployments that the user created.
    "azure": (),
    "azure-cognitive-services": (),
}
_EXPENSIVE_MODEL_PATTERN: Final = re.compile(r"(gpt-\d|(?<![a-z])o\d).*-pro(?![a-z])")
# A local server's model list has no types, so names are checked too.
_NON_CHAT_MODEL_PATTERN: Final = re.compile(
    r"embed|rerank|whisper|(?<![a-z])(image|tts|live|realtime|audio|deep-research|computer-use)\b"
)
_SPECIALIZED_MODEL_PATTERN: Final = re.compile(
    r"(?<![a-z])(mini|nano|lite|codex|chat|search|customtools|free|fast|flex)\b"
)
_CAPABILITY_NAMES: Final = ("toolcall", "reasoning", "structured_output", "temperature", "attachment")


def select_default_model(
    providers: ProvidersById, recent_refs: Sequence[ModelRef] = (), configured_ids: Collection[str] = ()
) -> Model | None:
    """Return the most recent available model, else the highest-ranked one of a preferred family, else any.

    If `configured_ids` contains some of the providers, select among those.
    """
    for ref in recent_refs:
        if ref.provider in providers and (model := providers[ref.provider].models.get(ref.model)):
            return model
    configured_providers = [provider for name, provider in providers.items() if name in configured_ids]
    return _select_highest_ranked_model(configured_providers) or _select_highest_ranked_model(
        list(providers.values())
    )


def _select_highest_ranked_model(providers: Sequence[Provider]) -> Model | None:
    for family_pattern in _PREFERRED_FAMILY_PATTERNS:
        family_models = (
            provider.models[model_id]
            for provider in providers
            for model_id in provider.models
            if family_pattern.search(model_id.lower())
        )
        if tool_models := [
            model for model in family_models if _is_chat_candidate(model) and model.capabilities.toolcall
        ]:
            return max(tool_models, key=_rank_model)
    candidates = (
        model for provider in providers for model in provider.models.values() if _is_chat_candidate(model)
    )
    return max(candidates, key=_rank_model, default=None)


def _is_chat_candidate(model: Model) -> bool:
    """Return whether `model` is suitable as a default chat model."""
    output_modalities, model_id = model.capabilities.output, model.id.lower()
    is_text_only = output_modalities.text and not (
        output_modalities.image or output_modalities.audio or output_modalities.video
    )
    is_excluded = _EXPENSIVE_MODEL_PATTERN.search(model_id) or _NON_CHAT_MODEL_PATTERN.search(model_id)
    return model.type == "chat" and is_text_only and model.capabilities.input.text and not is_excluded


def _rank_model(model: Model) -> tuple[bool, bool, str, bool, int]:
    """Return a sort key: tool support, not specialized, release date, first-party id, then shortest id."""
    model_id = model.id.lower()
    return (
        model.capabilities.toolcall,
        not _SPECIALIZED_MODEL_PATTERN.search(model_id),
        model.release_date,
        "/" not in model_id,
        -len(model_id),
    )


def select_small_model(provider: Provider, region: str = "") -> Model | None:
    """Return the provider's newest small model, for titles and summaries. `region` is the Bedrock region."""
    models = [model for model in provider.models.values() if _is_chat_candidate(model)]
    for family in _SMALL_FAMILIES_BY_PROVIDER.get(provider.id, _SMALL_FAMILIES):
        ranks = {
            model.id: _rank_inference_profile(model.id, region) if provider.id == AMAZON_BEDROCK else 1
            for model in models
            if model.family == family
        }
        if family_models := [provider.models[model_id] for model_id in ranks if ranks[model_id]]:
            return max(family_models, key=lambda model: (model.release_date, ranks[model.id], -len(model.id)))
    return None


def _rank_inference_profile(model_id: ModelID, region: str) -> int:
    """Return 3 for a global profile, 2 for `region`'s, 1 for no profile, and 0 for another region's."""
    prefix_match = PROFILE_PREFIX_PATTERN.match(model_id)
    if prefix_match is None:
        return 1
    return 3 if prefix_match[1] == "global" else 2 if region.startswith(f"{prefix_match[1]}-") else 0


def _parse_max_price(value: Decimal | float | str | None) -> Decimal | None:
    try:
        if value is None or Decimal(str(value)) >= 0:
            return None if value is None else Decimal(str(value))
    except ArithmeticError:
        pass
    raise InvalidRequest(
        "`max_input_price` and `max_output_price` must be numbers >= 0, in USD per million tokens, "
        f"got {value!r:.50}."
    )


@frozen
class ModelQuery:
    """The conditions of a model search. A model must meet all of them.

    Attributes:
        text: Words that must each occur in the model's full id, name or family. Default: none.
        provider: A provider id. Default: every available provider.
        capabilities: Any of `toolcall`, `reasoning`, `structured_output`, `temperature` and `attachment`.
        input: The input modalities that the model must support, such as `image` or `pdf`.
        min_context: The minimum context window in tokens. Default: 0.
        max_input_price: The maximum in USD per million tokens. A model with no price does not match.
        max_output_price: The maximum output price, in the same unit.
        type: The model type. Default: `"chat"`. `None` matches every type.
        limit: The maximum number of results. Default: no limit.

    Raises:
        InvalidRequest: A field has an invalid value.
    """

    text: str = ""
    provider: str | None = None
    capabilities: tuple[str, ...] = field(default=(), converter=freeze_strings)
    input: tuple[str, ...] = field(default=(), converter=freeze_strings)
    min_context: int = 0
    max_input_price: Decimal | None = field(default=None, converter=_parse_max_price)
    max_output_price: Decimal | None = field(default=None, converter=_parse_max_price)
    type: str | None = "chat"
    limit: int | None = None

    def __attrs_post_init__(self) -> None:
        _validate_choices("capabilities", self.capabilities, _CAPABILITY_NAMES)
        _validate_choices("input", self.input, sorted(MODALITIES))
        if not isinstance(self.text, str):
            raise InvalidRequest(f"`ModelQuery.text` must be a str, got {self.text!r:.50}.")
        for name, count in (("min_context", self.min_context), ("limit", self.limit or 0)):
            if not isinstance(count, int) or count < 0:
                raise InvalidRequest(f"`ModelQuery.{name}` must be an integer >= 0, got {count!r:.50}.")

    def matches(self, model: Model) -> bool:
        """Return whether `model` meets every condition."""
        cost = model.cost
        return (
            self.type in (None, model.type)
            and model.limit.context >= self.min_context
            and contains_search_terms(str(model.ref), model.name, model.family, self.text.lower().split())
            and all(getattr(model.capabilities, name) for name in self.capabilities)
            and all(modality in model.capabilities.input for modality in self.input)
            and _is_within_price(cost.input if cost else None, self.max_input_price)
            and _is_within_price(cost.output if cost else None, self.max_output_price)
        )


def _validate_choices(field_name: str, values: Iterable[Any], valid_values: Sequence[str]) -> None:
    for value in values:
        if value not in valid_values:
            raise InvalidRequest(
                f"`ModelQuery.{field_name}` accepts {', '.join(valid_values)}, got {value!r:.50}."
            )


def _is_within_price(price: Decimal | None, max_price: Decimal | None) -> bool:
    return max_price is None or (price is not None and price <= max_price)


def search_models(providers: ProvidersById, query: ModelQuery) -> tuple[Model, ...]:
    """Return the matching models, sorted by price if the query limits it, and otherwise by name."""
    selected_providers = (
        provider for provider_id, provider in providers.items() if query.provider in (None, provider_id)
    )
    search_terms = query.text.lower().split()
    matching_models = [
        model
        for models in (provider.models for provider in selected_providers)
        for model in (
            models.iter_matching_models(search_terms)
            if isinstance(models, ProviderModels)
            else models.values()
        )
        if query.matches(model)
    ]
    matching_models.sort(key=lambda model: (model.provider_id, model.id))
    if query.max_input_price is not None or query.max_output_price is not None:
        matching_models.sort(key=lambda model: model.cost.input + model.cost.output if model.cost else 0)
    return tuple(matching_models[: query.limit])


def suggest_models(name: str, providers: ProvidersById, catalog: Catalog) -> tuple[str, ...]:
    """Return up to three full names similar to `name`, whose provider or model may be wrong or absent."""
    first_segment, _, remainder = name.strip().partition("/")
    if not remainder and first_segment in providers:
        best_model = _select_highest_ranked_model([providers[ProviderID(first_segment)]])
        return (str(best_model.ref),) if best_model else ()
    all_providers = [
        *providers,
        *sorted(catalog.providers, key=lambda provider_id: (_is_reseller(provider_id, catalog), provider_id)),
    ]
    intended_providers = (
        [first_segment]
        if first_segment in all_providers
        else suggest_names(first_segment, all_providers, MEDIUM_SIMILARITY_CUTOFF)[:1]
    )
    likely_providers = intended_providers if remainder else list(providers)
    # A close match at another provider ranks above a distant match at the named one.
    for provider_ids, cutoff in (
        (likely_providers, MEDIUM_SIMILARITY_CUTOFF),
        (list(providers), MEDIUM_SIMILARITY_CUTOFF),
        (all_providers, STRICT_SIMILARITY_CUTOFF),
        (likely_providers, LOOSE_SIMILARITY_CUTOFF),
    ):
        provider_by_model: dict[str, str] = {}
        for provider_id in map(ProviderID, provider_ids):
            model_ids = (
                providers[provider_id].models
                if provider_id in providers
                else catalog.models(provider_id).list_ids()
            )
            for model_id in model_ids:
                provider_by_model.setdefault(model_id, provider_id)
        if suggested_ids := suggest_names(remainder or first_segment, provider_by_model, cutoff):
            return tuple(f"{provider_by_model[model_id]}/{model_id}" for model_id in suggested_ids)
    return ()


def _is_reseller(provider_id: ProviderID, catalog: Catalog) -> bool:
    """Return whether `provider_id` has no npm package of the same name. Suggestions prefer vendors."""
    return catalog.providers[provider_id].npm != f"@ai-sdk/{provider_id}"


_NO_MODEL_MESSAGE: Final = (
    "No model is available. Set a provider's key, such as ANTHROPIC_API_KEY, OPENAI_API_KEY or "
    "GEMINI_API_KEY (`modelport providers` lists them all), or run `modelport auth login PROVIDER`. For a "
    f"small model that needs no key, run: {LOCAL_INSTALL_COMMAND}"
)


def iter_default_candidates(
    states: Mapping[ProviderID, ProviderState], recent_refs: Sequence[ModelRef]
) -> Iterator[Model]:
    """Yield each provider's default model, in order of preference.

    Configured providers come first. One with only a general-purpose key is limited to `recent_refs`.
    """
    remaining_providers = {
        provider_id: _filter_default_candidates(states[provider_id], recent_refs)
        for provider_id in filter_available_providers(states)
        if states[provider_id].is_ready and not states[provider_id].is_in_process
    }
    while remaining_providers:
        configured_ids = [
            provider_id for provider_id in remaining_providers if states[provider_id].is_configured
        ]
        preferred_ids = configured_ids or [
            provider_id for provider_id in remaining_providers if states[provider_id].credential.source
        ]
        model = select_default_model(remaining_providers, recent_refs, preferred_ids)
        if model is None:
            return
        yield model
        del remaining_providers[model.provider_id]


def _filter_default_candidates(state: ProviderState, recent_refs: Sequence[ModelRef]) -> Provider:
    """Return the provider with only the models that may be the default."""
    if not state.has_incidental_credential:
        return _filter_callable_models(state)
    model_ids = (ref.model for ref in recent_refs if ref.provider == state.provider.id)
    models = {model_id: state.models[model_id] for model_id in model_ids if model_id in state.models}
    return evolve(state.provider, models=models)


def _filter_callable_models(state: ProviderState) -> Provider:
    """Return the provider with only the models that its credential can call."""
    package = get_provider_spec(state.provider.id).key_package
    if package is None or state.credential.key is None or state.own_url:
        return state.provider
    models = {
        model_id: model
        for model_id, model in state.models.items()
        if normalize_package_name(model.api.npm) == package
    }
    return evolve(state.provider, models=models)


def select_default_local_model(
    states: Mapping[ProviderID, ProviderState], recent_refs: Sequence[ModelRef]
) -> Model | None:
    """Return the most recent in-process model, else the config's first, else the built-in one.

    Return `None` if a configured provider has a setup error, so that the error is reported instead.
    """
    state = states.get(LOCAL)
    if state is None or not state.is_in_process or state.source is None or _find_setup_error(states):
        return None
    model_ids = (
        *(ref.model for ref in recent_refs if ref.provider == LOCAL),
        *state.config.models,
        DEFAULT_LOCAL_MODEL,
    )
    return next(filter(None, (find_model(state, model_id) for model_id in model_ids)), None)


def make_no_default_error(states: Mapping[ProviderID, ProviderState]) -> ModelportError:
    """Return the first provider setup error, or else an `AuthError` with setup instructions."""
    return _find_setup_error(states) or AuthError(_NO_MODEL_MESSAGE)


def _find_setup_error(states: Mapping[ProviderID, ProviderState]) -> ModelportError | None:
    for provider_id, state in states.items():
        if state.config.error is not None and state.source and not state.has_incidental_credential:
            return evolve(state.config.error)
        if state.source and not state.is_in_process and state.lists_models and not state.models:
            return AuthError(
                f"The server of the provider {provider_id!r} is unreachable or lists no model. "
                f"{_NO_MODEL_MESSAGE}"
            )
        if state.config.unset_key_variables and not state.is_ready:
            return AuthError(format_missing_key_message(provider_id, state.key_variables))
    return None
