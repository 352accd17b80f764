"""`modelport models`."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Final

import click
from attrs import asdict

from ..adapters.catalog.sources import LiveCatalog
from ..domain.errors import unwrap
from ..domain.ids import LOCAL, ProviderID
from ..domain.jsonvalue import JsonDict
from ..domain.model import Model, Provider
from ..domain.providers.selection import ModelQuery, search_models
from ..layers.blocking import LLM
from .client import open_client
from .completion import complete_provider_names
from .output import format_json_list, format_table, print_diagnostic, print_output

# The catalog has thousands of models. Most are resold models of these vendors.
_VENDOR_IDS: Final = ("anthropic", "deepseek", "google", "mistral", "openai", "xai")
_CAPABILITY_FIELDS: Final = {"tools": "toolcall", "reasoning": "reasoning", "schema": "structured_output"}
_MEDIA_MODALITIES: Final = ("image", "pdf", "audio", "video")
_TABLE_HEADERS: Final = ("MODEL", "CONTEXT", "OUTPUT", "$/M IN", "$/M OUT", "CAN")


def _parse_token_count(_context: click.Context, _parameter: click.Parameter, text: str) -> int:
    count_match = re.fullmatch(
        r"(\d{1,12}(?:\.\d+)?) ?([km]?)", re.sub(r"[,_](?=\d{3})", "", text.strip().lower())
    )
    if count_match is None:
        raise click.BadParameter(f"Expected a token count, such as 128000, 200k or 1m, got {text!r:.40}.")
    return int(Decimal(count_match[1]) * {"": 1, "k": 1000, "m": 1_000_000}[count_match[2]])


@click.command()
@click.argument("search_terms", metavar="[WORDS]...", nargs=-1)
@click.option(
    "--provider",
    "-p",
    metavar="ID",
    shell_complete=complete_provider_names,
    help="List only this provider, even if it is not set up.",
)
@click.option("--all", "include_all", is_flag=True, help="Include the providers that are not set up.")
@click.option(
    "--can",
    "capability_names",
    multiple=True,
    type=click.Choice([*_CAPABILITY_FIELDS, *_MEDIA_MODALITIES], case_sensitive=False),
    help="A required capability or input type.",
)
@click.option(
    "--min-context", default="0", metavar="TOKENS", callback=_parse_token_count, help="Such as 200k."
)
@click.option("--max-input-price", metavar="USD", help="Per million tokens. Sorts by price.")
@click.option("--max-output-price", metavar="USD", help="Per million tokens. Sorts by price.")
@click.option(
    "--type", "model_type", default="chat", metavar="TYPE", help="chat (the default), embedding, ... or any."
)
@click.option(
    "--limit", "-n", type=click.IntRange(1), metavar="COUNT", help="The maximum number of models to list."
)
@click.option("--json", "as_json", is_flag=True, help="Write a JSON array, with variants and every price.")
@click.option("--refresh", is_flag=True, help="Fetch the catalog first.")
def models(
    search_terms: Sequence[str],
    provider: str | None,
    include_all: bool,
    capability_names: Sequence[str],
    model_type: str,
    as_json: bool,
    refresh: bool,
    **query_limits: Any,
) -> None:
    """List the available models, or those whose name contains each of WORDS.

    \b
    modelport models sonnet
    modelport models --all --can tools --can image --min-context 200k --max-input-price 1
    """
    query = ModelQuery(
        " ".join(search_terms),
        capabilities=[_CAPABILITY_FIELDS[name] for name in capability_names if name in _CAPABILITY_FIELDS],
        input=[name for name in capability_names if name in _MEDIA_MODALITIES],
        type=None if model_type.lower() == "any" else model_type.lower(),
        **query_limits,
    )
    with open_client() as llm:
        if refresh and isinstance(llm.layer.catalog, LiveCatalog):
            print_diagnostic(
                f"The catalog now has {len(unwrap(llm.layer.catalog.refresh_now()).providers)} providers."
            )
        available_providers = unwrap(llm.providers())
        selected_providers, selection_note = _select_providers(
            llm, available_providers, provider, include_all
        )
    matching_models = search_models(selected_providers, query)
    if as_json:
        print_output(
            format_json_list(
                _build_model_record(model, model.provider_id in available_providers)
                for model in matching_models
            )
        )
    elif matching_models:
        print_output(
            format_table(
                _TABLE_HEADERS,
                map(_format_model_row, matching_models),
                right_aligned_columns=_TABLE_HEADERS[1:5],
            )
        )
    if not matching_models:
        print_diagnostic(
            "No model matches." + ("" if include_all or provider else " --all searches every provider.")
        )
    elif selection_note:
        print_diagnostic(selection_note)


def _select_providers(
    llm: LLM,
    available_providers: Mapping[ProviderID, Provider],
    requested_provider: str | None,
    include_all: bool,
) -> tuple[Mapping[ProviderID, Provider], str]:
    """Return the providers to list, and a message that describes the selection."""
    all_providers = unwrap(llm.list_all_providers())
    if requested_provider is not None:
        provider_id = unwrap(llm.resolve_provider_id(requested_provider))
        selection_note = (
            ""
            if provider_id in available_providers
            else f"See `modelport providers {provider_id}` to set it up."
        )
        return {provider_id: all_providers[provider_id]}, selection_note
    if include_all:
        return all_providers, ""
    if available_providers.keys() - {LOCAL}:
        return available_providers, ""
    return {
        **{name: provider for name, provider in all_providers.items() if name in _VENDOR_IDS},
        **available_providers,
    }, (
        "No key is set, so these are the main vendors' models. "
        "`modelport providers` shows what to set, and --all lists every provider."
    )


def _list_capabilities(model: Model) -> list[str]:
    capabilities = model.capabilities
    return [
        *(name for name, field in _CAPABILITY_FIELDS.items() if getattr(capabilities, field)),
        *(name for name in _MEDIA_MODALITIES if name in capabilities.input),
    ]


def _format_model_row(model: Model) -> tuple[str, ...]:
    prices = (model.cost.input, model.cost.output) if model.cost else (None, None)
    token_limits = (model.limit.context, model.limit.output)
    return (
        str(model.ref),
        *map(_format_token_count, token_limits),
        *map(_format_price, prices),
        ",".join(_list_capabilities(model)),
    )


def _format_token_count(token_count: int) -> str:
    if token_count >= 1_000_000:
        return f"{token_count / 1e6:.3g}m"
    return f"{token_count // 1000}k" if token_count >= 1000 else str(token_count or "-")


def _format_price(price_usd: Decimal | None) -> str:
    return (
        "-"
        if price_usd is None
        else f"{price_usd:.2f}"
        if price_usd == round(price_usd, 2)
        else f"{price_usd:.4f}".rstrip("0")
    )


def _build_model_record(model: Model, is_available: bool) -> JsonDict:
    """Return the JSON record of `model`, omitting options and headers, which may contain secrets."""
    return {
        "model": str(model.ref),
        "provider": model.provider_id,
        "id": model.id,
        "name": model.name,
        "available": is_available,
        "type": model.type,
        "status": model.status,
        "release_date": model.release_date or None,
        "can": _list_capabilities(model),
        "variants": list(model.variants),
        "limit": asdict(model.limit),
        "cost": model.cost and asdict(model.cost),
    }
