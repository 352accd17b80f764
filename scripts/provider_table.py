"""Write docs/provider-table.md from the bundled catalog: `python scripts/provider_table.py`."""

from pathlib import Path

import modelport as mp
from modelport.adapters.runtime.workers import run_sync
from modelport.domain.providers.packages import get_provider_spec
from modelport.domain.providers.state import make_placeholder_model

PAGE_PATH = Path(__file__).parents[1] / "docs" / "provider-table.md"
PAGE_HEADER = """# Table of providers

Generated from the bundled catalog by `python scripts/provider_table.py`. Any one of a provider's key
variables is enough. [Providers](providers.md) explains the settings and the cloud logins.

{callable} of these {count} providers have a built-in protocol and a model. No hosted provider was called to
make this table.

| Provider | Models | Protocol | Key variables | Settings | Note |
|---|---|---|---|---|---|
"""
PLUGIN_REQUIRED_NOTE = "**Cannot be called** without a [plugin](plugins.md) for `{npm}`."
NO_MODELS_NOTE = (
    "**Cannot be called** until the config names a model: all those in the catalog are deprecated."
)


def format_note(state, resolver):
    """Return the reason why the provider cannot be called, or its alternative credential."""
    spec = get_provider_spec(state.provider.id)
    if resolver.check_provider_package(state):
        return PLUGIN_REQUIRED_NOTE.format(npm=state.entry.npm)
    if not state.models:
        return NO_MODELS_NOTE
    if state.is_in_process:
        return "Needs no key, but the `local` extra."
    if spec.has_generic_key_variable:
        return "The variable counts only when a model is named."
    if spec.public_key:
        return "Its free models need no key, when named."
    return "Or the cloud's own login." if spec.supports_cloud_credentials else ""


def format_row(state, resolver):
    models = [model for model in state.models.values() if model.type == "chat"] or [
        make_placeholder_model(state)
    ]
    protocols = sorted({resolver.build_loader_context(state, model).route.protocol for model in models})
    setting_variables = [name for name in state.provider.env if name not in state.key_variables]
    cells = (
        f"`{state.provider.id}`",
        str(len(state.models)),
        "" if resolver.check_provider_package(state) else ", ".join(protocols),
        *(", ".join(f"`{name}`" for name in names) for names in (state.key_variables, setting_variables)),
        format_note(state, resolver),
    )
    return f"| {' | '.join(cells)} |\n"


def render_page():
    with mp.LLM(mp.layers.isolated()) as llm:
        index = mp.unwrap(run_sync(llm.session.registry.load_index()))
        rows = [format_row(state, index.resolver) for state in run_sync(index.load_states()).values()]
    callable_count = sum("Cannot be called" not in row for row in rows)
    return PAGE_HEADER.format(callable=callable_count, count=len(rows)) + "".join(rows)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
