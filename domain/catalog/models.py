"""One provider's models, from the catalog and the config. Each is built on first access."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, Final

from attrs import evolve
from msgspec.structs import replace

from ..config.records import ProviderConfig
from ..ids import (
    GITHUB_COPILOT,
    OPENAI,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
    OPENROUTER,
    ModelID,
    ProtocolID,
    ProviderID,
)
from ..jsontext import decode_json, encode_json
from ..jsonvalue import JsonDict, JsonObject, freeze_object, merge_objects
from ..model import MODALITIES, OPENAI_COMPATIBLE_PACKAGE, Api, Capabilities, Limit, Modalities, Model
from ..providers.packages import (
    DEFAULT_PACKAGE_BY_PROTOCOL,
    PACKAGES_BY_NAME,
    Package,
    normalize_package_name,
)
from ..transforms.variants import build_variants
from .entries import (
    ExperimentalEntry,
    LimitEntry,
    ModalitiesEntry,
    ModeEntry,
    ModelEntry,
    ProviderEntry,
    ProviderOverride,
    build_cost,
)
from .index import Catalog, ModelEntries

# Every OpenAI vision model supports PDFs, but the catalog omits `pdf` for many of them.
# Sources: OpenAI's file inputs guide, and `supports_pdf_input` in LiteLLM's model table.
_PDF_PROVIDER_IDS: Final = frozenset({"openai", "azure", "azure-cognitive-services"})
_PDF_MODEL_PATTERN: Final = re.compile(r"gpt-(?:4o|4\.|[5-9]|daybreak)|o[1-9]")


def add_missing_pdf_modality(provider_id: str, model_id: str, entry: ModelEntry) -> ModelEntry:
    """Return `entry` with the `pdf` input modality if the model supports it and the catalog omits it."""
    if provider_id not in _PDF_PROVIDER_IDS or entry.modalities is None:
        return entry
    modalities = entry.modalities.input or ()
    if "image" not in modalities or "pdf" in modalities or not _PDF_MODEL_PATTERN.match(model_id):
        return entry
    return replace(entry, modalities=replace(entry.modalities, input=(*modalities, "pdf")))


_SNAKE_CASE_BOUNDARY_PATTERN: Final = re.compile(r"_([a-z])")


def overlay_entry[T](base: T, overlay: T) -> T:
    """Merge `overlay` into `base` recursively. `None` is unset, and a list is replaced."""
    overlay_type: Any = type(overlay)
    if base is None or overlay is None:
        return base if overlay is None else overlay
    merged_value: Any = overlay
    if type(base) is type(overlay) and (field_names := getattr(overlay_type, "__match_args__", ())):
        merged_value = overlay_type(
            *[overlay_entry(getattr(base, name), getattr(overlay, name)) for name in field_names]
        )
    elif isinstance(base, dict) and isinstance(overlay, dict):
        merged_value = base | {
            k: v if v is None else overlay_entry(base.get(k), v) for k, v in overlay.items()
        }
    result: T = merged_value
    return result


def get_modes(entry: ModelEntry) -> dict[str, ModeEntry]:
    """Return the entry's modes by name."""
    return (entry.experimental.modes or {}) if isinstance(entry.experimental, ExperimentalEntry) else {}


def build_mode_entry(model_id: str, entry: ModelEntry, mode_name: str) -> ModelEntry:
    """Return the entry for a mode: the same wire id, with the mode's prices, options and headers."""
    mode = get_modes(entry)[mode_name]
    provider_override = mode.provider or ProviderOverride()
    overrides = ModelEntry(
        id=entry.id or model_id,
        name=f"{entry.name or model_id} {mode_name.capitalize()}",
        options=_to_options(provider_override.body or {}),
        headers=provider_override.headers,
    )
    # With the base model's tiers, a long prompt in an expensive mode would cost less than a short one.
    return replace(overlay_entry(entry, overrides), cost=mode.cost or entry.cost, experimental=None)


def _to_options(body: JsonObject) -> JsonDict:
    """Convert a mode's wire field names to camel-case option names."""
    options = {
        _SNAKE_CASE_BOUNDARY_PATTERN.sub(lambda match: match[1].upper(), key): value
        for key, value in body.items()
    }
    reasoning = options.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.keys() == {"mode"}:
        options["reasoningMode"] = options.pop("reasoning")["mode"]
    return options


def build_default_entry(declared_entry: ModelEntry) -> ModelEntry:
    """Return the defaults for a model that the catalog lacks.

    It accepts a temperature and any file unless the config overrides that. A provider that rejects one
    returns an error, whereas omitting a file would silently produce an incorrect reply.
    """
    input_modalities = ("text",) if declared_entry.attachment is False else tuple(sorted(MODALITIES))
    if declared_entry.modalities and declared_entry.modalities.input is not None:
        input_modalities = declared_entry.modalities.input
    return ModelEntry(
        temperature=True,
        attachment=input_modalities != ("text",),
        modalities=ModalitiesEntry(input=input_modalities),
    )


# These support both OpenAI protocols, as does every package whose protocol is Responses.
_DUAL_PROTOCOL_PACKAGES: Final = ("github-copilot", "gitlab-ai-provider")
_EMPTY_OVERRIDE: Final = ProviderOverride()


def resolve_api(
    wire_id: str,
    provider: ProviderEntry | None,
    catalog_entry: ModelEntry | None,
    config: ProviderConfig,
    declared_entry: ModelEntry | None,
) -> Api:
    """Resolve a model's API from, in order of precedence: model config, provider config, catalog.

    As in OpenCode, a provider's configured `npm` applies only to the models that the config lists. Its `api`
    applies to all of them, so that a key for a proxy is sent to no other host.
    """
    declared_override, catalog_override = (
        (declared_entry and declared_entry.provider) or _EMPTY_OVERRIDE,
        (catalog_entry and catalog_entry.provider) or _EMPTY_OVERRIDE,
    )
    url = declared_override.api or config.api or catalog_override.api or (provider.api if provider else "")
    configured_npm = declared_override.npm or (config.npm if declared_entry or not catalog_entry else None)
    npm = configured_npm or catalog_override.npm or (provider.npm if provider else OPENAI_COMPATIBLE_PACKAGE)
    protocol = declared_override.protocol or (None if declared_override.npm else config.protocol)
    if protocol and not configured_npm:
        npm = _select_package(protocol, npm)
    shape = declared_override.shape or (None if configured_npm else catalog_override.shape)
    return Api(wire_id, url, npm, shape, ProtocolID(protocol) if protocol else None)


def _select_package(protocol: str, npm: str) -> str:
    """Return `npm` if it supports `protocol`, to keep its rules, or else the protocol's default package."""
    package_name = normalize_package_name(npm)
    supported_protocols = {PACKAGES_BY_NAME.get(package_name, Package()).protocol}
    if OPENAI_RESPONSES in supported_protocols or package_name in _DUAL_PROTOCOL_PACKAGES:
        supported_protocols |= {OPENAI_CHAT, OPENAI_RESPONSES}
    return (
        npm
        if protocol in supported_protocols or protocol not in DEFAULT_PACKAGE_BY_PROTOCOL
        else f"@ai-sdk/{DEFAULT_PACKAGE_BY_PROTOCOL[protocol]}"
    )


# Aliases of ChatGPT's model, which these providers list but which accepts none of GPT-5's settings.
_CHAT_ALIASES_BY_PROVIDER: Final = {
    OPENAI: ("gpt-5-chat-latest",),
    GITHUB_COPILOT: ("gpt-5-chat-latest",),
    OPENROUTER: ("gpt-5-chat-latest", "openai/gpt-5-chat"),
}
_EMPTY_ENTRY: Final = ModelEntry()
_MAX_MODEL_ID_LENGTH: Final = 2048


class ProviderModels(Mapping[ModelID, Model]):
    """The usable models of a provider. A lookup decodes and builds only the requested model."""

    def __init__(
        self,
        provider_id: ProviderID,
        catalog: Catalog,
        config: ProviderConfig,
        includes_alpha: bool,
        served_ids: Iterable[str],
    ) -> None:
        self._provider_id = provider_id
        self._catalog = catalog
        self._config = config
        self._includes_alpha = includes_alpha
        context_windows = served_ids if isinstance(served_ids, Mapping) else dict.fromkeys(served_ids)
        self._declared_entries = {
            ModelID(model_id): ModelEntry(limit=LimitEntry(context=context_tokens))
            if context_tokens
            else _EMPTY_ENTRY
            for model_id, context_tokens in context_windows.items()
        } | dict(config.models)
        self._built_models: dict[ModelID, Model] = {}

    def __getitem__(self, model_id: ModelID) -> Model:
        model = self._built_models.get(model_id)
        if model is None:
            catalog_entry, entry = self._find_entries(model_id)
            if entry is None or self._find_exclusion_reason(model_id, entry):
                raise KeyError(model_id)
            model = self._built_models.setdefault(model_id, self._build_model(model_id, catalog_entry, entry))
        return model

    def __iter__(self) -> Iterator[ModelID]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __bool__(self) -> bool:
        return next(self._iter_usable_ids(), None) is not None

    def __repr__(self) -> str:
        return f"<{len(self)} models of {self._provider_id}>"

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def iter_matching_models(self, search_terms: Sequence[str]) -> Iterator[Model]:
        """Yield the models whose full id, name or family contains all `search_terms`. Build only those."""
        for model_id in dict.fromkeys(self._iter_candidate_ids()):
            entry = self._find_entries(model_id)[1] or _EMPTY_ENTRY
            is_match = contains_search_terms(
                f"{self._provider_id}/{model_id}", entry.name, entry.family, search_terms
            )
            if is_match and (model := self.get(model_id)):
                yield model

    def get_exclusion_reason(self, model_id: ModelID) -> str | None:
        """Return why `model_id` is excluded, as a clause to follow its id in a message, or `None`."""
        _, entry = self._find_entries(model_id)
        return self._find_exclusion_reason(model_id, entry) if entry else None

    @cached_property
    def _entries(self) -> ModelEntries:
        return self._catalog.models(self._provider_id)

    @cached_property
    def _ids(self) -> tuple[ModelID, ...]:
        return tuple(dict.fromkeys(self._iter_usable_ids()))

    def _iter_usable_ids(self) -> Iterator[ModelID]:
        for model_id in self._iter_candidate_ids():
            if (entry := self._find_entries(model_id)[1]) and not self._find_exclusion_reason(
                model_id, entry
            ):
                yield model_id

    def _iter_candidate_ids(self) -> Iterator[ModelID]:
        for model_id in self._entries.list_ids():
            yield model_id
            yield from (
                ModelID(f"{model_id}-{mode}") for mode in get_modes(self._entries.get(model_id, _EMPTY_ENTRY))
            )
        yield from self._declared_entries

    def _find_catalog_entry(self, model_id: str) -> ModelEntry | None:
        """Return the catalog's model or mode `model_id`. If both exist, return the one listed later."""
        entries = self._entries
        entry, base_id = entries.find_entry(model_id), model_id
        while base_id := base_id.rpartition("-")[0]:
            base_entry, mode_name = entries.find_entry(base_id), model_id[len(base_id) + 1 :]
            if (
                base_entry
                and mode_name in get_modes(base_entry)
                and (entry is None or entries.is_listed_after(base_id, model_id))
            ):
                return add_missing_pdf_modality(
                    self._provider_id, base_id, build_mode_entry(base_id, base_entry, mode_name)
                )
        return entry and add_missing_pdf_modality(self._provider_id, model_id, entry)

    def _find_entries(self, model_id: ModelID) -> tuple[ModelEntry | None, ModelEntry | None]:
        """Return the catalog's entry for `model_id`, and that entry with the config merged over it."""
        declared_entry = self._declared_entries.get(model_id)
        if declared_entry is None:
            catalog_entry = (
                self._find_catalog_entry(model_id)
                if isinstance(model_id, str) and len(model_id) <= _MAX_MODEL_ID_LENGTH
                else None
            )
            return catalog_entry, catalog_entry
        if declared_entry.id and (catalog_entry := self._find_catalog_entry(declared_entry.id)):
            # An alias uses its target's wire id, which for a mode differs from the id in the config.
            return catalog_entry, overlay_entry(
                catalog_entry, replace(declared_entry, id=catalog_entry.id or declared_entry.id)
            )
        catalog_entry = self._find_catalog_entry(model_id)
        return catalog_entry, overlay_entry(
            catalog_entry or build_default_entry(declared_entry), declared_entry
        )

    def _find_exclusion_reason(self, model_id: ModelID, entry: ModelEntry) -> str | None:
        config, key_path = self._config, f"provider.{self._provider_id}"
        if entry.disable:
            return f'is disabled by "disable" under {key_path}.models in your config.'
        # Ollama lists `llama3` as `llama3:latest`.
        if model_id in config.blacklist or model_id.removesuffix(":latest") in config.blacklist:
            return f"is in {key_path}.blacklist in your config."
        if config.whitelist is not None and model_id not in config.whitelist:
            return f"is not in {key_path}.whitelist in your config."
        if entry.status == "deprecated":
            return f'is deprecated. To use it, set "status": "active" for it under {key_path}.models.'
        if entry.status == "alpha" and not self._includes_alpha:
            return "is in alpha. To use it, set MODELPORT_ENABLE_EXPERIMENTAL_MODELS=1."
        if (
            model_id in _CHAT_ALIASES_BY_PROVIDER.get(self._provider_id, ())
            and model_id not in self._declared_entries
        ):
            return f"is an alias for ChatGPT's model. To use it, list it under {key_path}.models."
        return None

    def _build_model(self, model_id: ModelID, catalog_entry: ModelEntry | None, entry: ModelEntry) -> Model:
        provider = self._catalog.providers.get(self._provider_id)
        api = resolve_api(
            entry.id or model_id, provider, catalog_entry, self._config, self._declared_entries.get(model_id)
        )
        if catalog_entry is None and entry.interleaved is None and _requires_reasoning_content(api):
            entry = replace(entry, interleaved="reasoning_content")
        model = _convert_entry_to_model(self._provider_id, model_id, api, entry)
        variants = build_variants(model, entry.reasoning_options)
        if entry.variants:
            return evolve(model, variants=_filter_enabled_variants(merge_objects(variants, entry.variants)))
        return evolve(model, variants=_intern_variants(encode_json(variants))) if variants else model


def contains_search_terms(
    full_id: str, name: str | None, family: str | None, search_terms: Sequence[str]
) -> bool:
    """Return whether each of the lower-case `search_terms` occurs in `full_id`, `name` or `family`."""
    return all(map(f"{full_id} {name or ''} {family or ''}".lower().__contains__, search_terms))


def build_models(
    provider_id: ProviderID,
    catalog: Catalog,
    config: ProviderConfig | None = None,
    *,
    includes_alpha: bool = False,
    served_ids: Iterable[str] = (),
) -> ProviderModels:
    """Return the provider's lazily built models.

    `served_ids` are additional ids from a server's `/models`, or a mapping from them to context windows.
    """
    return ProviderModels(provider_id, catalog, config or ProviderConfig(), includes_alpha, served_ids)


def _requires_reasoning_content(api: Api) -> bool:
    """Return whether this is DeepSeek, which rejects a tool call that lacks its `reasoning_content`."""
    return api.npm == OPENAI_COMPATIBLE_PACKAGE and "deepseek" in api.id.lower()


@lru_cache(maxsize=1024)
def _intern_variants(variants_json: bytes) -> JsonObject:
    """Return a shared copy of `variants_json`, since thousands of models have identical variants."""
    return freeze_object(decode_json(variants_json))


def _filter_enabled_variants(variants: JsonObject) -> JsonObject:
    return {
        name: {key: value for key, value in options.items() if key != "disabled"}
        for name, options in variants.items()
        if not options.get("disabled")
    }


def _convert_entry_to_model(provider_id: ProviderID, model_id: ModelID, api: Api, entry: ModelEntry) -> Model:
    limit_entry = entry.limit or LimitEntry()
    return Model(
        id=model_id,
        provider_id=provider_id,
        api=api,
        name=entry.name or model_id,
        family=entry.family or "",
        capabilities=_build_capabilities(entry),
        cost=build_cost(entry.cost),
        limit=Limit(
            *[max(size or 0, 0) for size in (limit_entry.context, limit_entry.output, limit_entry.input)]
        ),
        status=entry.status or "active",
        release_date=entry.release_date or "",
        options=entry.options,
        headers=entry.headers,
        type=entry.type or "chat",
    )


def _build_capabilities(entry: ModelEntry) -> Capabilities:
    modalities_entry, interleaved = entry.modalities or ModalitiesEntry(), entry.interleaved
    return Capabilities(
        temperature=bool(entry.temperature),
        reasoning=bool(entry.reasoning),
        attachment=bool(entry.attachment),
        toolcall=entry.tool_call is not False,
        structured_output=bool(entry.structured_output),
        input=_build_modalities(MODALITIES.intersection(modalities_entry.input or ("text",))),
        output=_build_modalities(MODALITIES.intersection(modalities_entry.output or ("text",))),
        interleaved=interleaved.get("field", True) if isinstance(interleaved, dict) else interleaved or False,
    )


@cache
def _build_modalities(modality_names: frozenset[str]) -> Modalities:
    return Modalities(**{modality: modality in modality_names for modality in MODALITIES})
