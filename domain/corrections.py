"""Corrections to the parts of a request that modelport chose, and their effect on a model's encoding.

A correction changes only a model's defaults. The caller's settings (request, agent, variant, config and
hooks) are applied over the defaults afterwards, so no correction can remove one.
"""

from collections.abc import Mapping
from typing import Any, Final, Literal

from attrs import evolve, field, frozen
from msgspec import Struct
from msgspec.structs import replace

from .changes import Change
from .jsonvalue import JsonDict, JsonObject
from .model import Route
from .providers.packages import get_provider_spec
from .record import Record
from .request import Request, Settings
from .transforms.options import overlay_options, select_model_options
from .transforms.profile import ModelProfile
from .wire.codec import EncodingContext

# The maximum number of corrected requests that one call sends to one model.
MAX_CORRECTIONS: Final = 3

type CorrectionKind = Literal["setting", "option", "dialect", "header", "stream", "forced-output", "replay"]


@frozen(eq=False, repr=False)
class Correction(Record):
    """One changed default: `path` identifies it within its `kind`, and `value` replaces it (`None` omits).

    `change` is reported on each reply. If `is_persistent` is false, it applies to one call only.
    """

    kind: CorrectionKind
    path: tuple[str, ...] = ()
    value: Any = None
    change: Change | None = field(default=None, eq=False)
    is_persistent: bool = field(default=True, eq=False)


# The encoder reports the dummy tool itself, in the requests that contain it.
DUMMY_TOOL_CORRECTION: Final = Correction("dialect", ("dummy_tool",), True)


def is_litellm_response(headers: Mapping[str, str]) -> bool:
    """Return whether `headers` identify a LiteLLM proxy, which needs `DUMMY_TOOL_CORRECTION`."""
    return "x-litellm-" in " ".join(headers)


class CorrectedModel(Struct, frozen=True, eq=False):
    """A model's profile and encoding context after `corrections`."""

    profile: ModelProfile
    context: EncodingContext
    corrections: tuple[Correction, ...] = ()
    changes: tuple[Change, ...] = ()
    # The `stream` value that the server requires, or `None` if it has rejected neither value.
    required_stream_mode: bool | None = None
    forces_output_tool: bool = True
    # The same model with its cache markers, if a correction omits them. Used for explicit cache settings.
    model_with_cache_markers: CorrectedModel | None = None


def select_corrected_model(model: CorrectedModel, request: Request[Any]) -> CorrectedModel:
    """Return `model`, or its form with cache markers if `request` has a cache setting or a breakpoint."""
    if model.model_with_cache_markers is None:
        return model
    parts = [*request.messages, *(*getattr(message, "parts", ()) for message in request.messages)]
    has_cache_setting = request.cache or any(getattr(part, "cache", False) for part in parts)
    return model.model_with_cache_markers if has_cache_setting else model


def apply_correction(model: CorrectedModel, correction: Correction) -> CorrectedModel:
    """Return `model` with `correction`, which replaces an earlier correction of the same default."""
    target = (correction.kind, correction.path)
    corrections = (*(entry for entry in model.corrections if (entry.kind, entry.path) != target), correction)
    changes = tuple(entry.change for entry in corrections if entry.change)
    model_with_cache_markers = model.model_with_cache_markers
    if correction.path == ("cache_marker",):
        model_with_cache_markers = model_with_cache_markers or model
    elif model_with_cache_markers is not None:
        model_with_cache_markers = apply_correction(model_with_cache_markers, correction)
    model = replace(
        model, corrections=corrections, changes=changes, model_with_cache_markers=model_with_cache_markers
    )
    profile, context = model.profile, model.context
    match correction.kind:
        case "stream":
            return replace(model, required_stream_mode=correction.value)
        case "forced-output":
            return replace(model, forces_output_tool=False)
        case "replay":
            return replace(model, context=replace(context, origin=None))
        case "dialect":
            dialect = evolve(context.dialect, **{correction.path[0]: correction.value})
            return replace(model, context=replace(context, dialect=dialect))
        case "header":
            route = _remove_default_header(context.route, correction.path[0])
            return replace(model, context=replace(context, route=route))
    defaults = replace(
        profile.defaults,
        standard_settings=_correct_settings(profile.defaults.standard_settings, correction, profile),
        small_settings=_correct_settings(profile.defaults.small_settings, correction, profile),
        supports_cache_key=profile.defaults.supports_cache_key and correction.path != ("promptCacheKey",),
    )
    return replace(model, profile=replace(profile, defaults=defaults))


def _correct_settings(settings: Settings, correction: Correction, profile: ModelProfile) -> Settings:
    name = correction.path[0]
    if correction.kind == "setting":
        return evolve(settings, **{name: correction.value})
    options = remove_option(settings.options, correction.path)
    if correction.value is not None:
        options[name] = correction.value
    # A profile's defaults include the model's options from the config, which must not be corrected.
    configured_options = select_model_options(profile.features.model.options, profile.features, [])
    return evolve(settings, options=overlay_options(options, configured_options))


def remove_option(options: JsonObject, path: tuple[str, ...]) -> JsonDict:
    """Return `options` without the value at `path`, and without any object that this leaves empty."""
    remaining_options = dict(options)
    value = remaining_options.pop(path[0], None)
    if len(path) > 1 and isinstance(value, dict) and (nested_options := remove_option(value, path[1:])):
        remaining_options[path[0]] = nested_options
    return remaining_options


def get_default_headers(route: Route) -> Mapping[str, str]:
    """Return the headers that modelport adds for the provider of `route`."""
    return {**get_provider_spec(route.package).headers, **get_provider_spec(route.provider.id).headers}


def _remove_default_header(route: Route, name: str) -> Route:
    """Remove the default items of the comma-separated header `name`, except those that the config sets."""
    configured_items = {
        item.strip()
        for layer in (route.provider.options.get("headers") or {}, route.model.headers)
        for key, value in layer.items()
        if key.lower() == name
        for item in str(value).split(",")
    }
    removed_items = set(get_default_headers(route)[name].split(",")) - configured_items
    headers = dict(route.headers)
    if items := [
        item for item in headers.pop(name, "").split(",") if item and item.strip() not in removed_items
    ]:
        headers[name] = ",".join(items)
    return evolve(route, headers=headers)
