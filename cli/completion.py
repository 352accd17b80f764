"""`modelport completion`, and the names that a shell can complete."""

import re
from collections.abc import Callable, Iterable
from typing import Final

import click
lazy from click.shell_completion import get_completion_class

from .output import print_output
lazy from ..domain.errors import ModelportError, unwrap
lazy from ..layers.blocking import LLM
lazy from ..layers.layer import live

# Bash inserts a completion unquoted, and names from the catalog and from servers are untrusted.
_SHELL_SAFE_PATTERN: Final = r"\w[\w./:@+~-]*"


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish", "powershell"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    \b
    bash:  eval "$(modelport completion bash)"
    zsh:   eval "$(modelport completion zsh)"
    fish:  modelport completion fish | source
    """
    completion_class = get_completion_class(shell)
    assert completion_class is not None
    print_output(completion_class(ctx.find_root().command, {}, "modelport", "_MODELPORT_COMPLETE").source())


def complete_model_names(ctx: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete model names of the providers that match `prefix`, preferring configured providers."""

    def list_model_names(llm: LLM) -> Iterable[str]:
        provider_prefix = prefix.partition("/")[0]
        for providers in (llm.providers().value_or({}), unwrap(llm.list_all_providers())):
            if matching_providers := [
                provider for name, provider in providers.items() if name.startswith(provider_prefix)
            ]:
                return [
                    f"{provider.id}/{model}" for provider in matching_providers for model in provider.models
                ]
        return ()

    return _list_completions(ctx, prefix, list_model_names)


def complete_provider_names(ctx: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete the id of any known provider."""
    return _list_completions(ctx, prefix, lambda llm: unwrap(llm.list_all_providers()))


def complete_variant_names(ctx: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete the variants of the model on the command line, or of the default model."""

    def list_variant_names(llm: LLM) -> Iterable[str]:
        model = llm.model(ctx.params["model"]) if ctx.params.get("model") else llm.default_model()
        return model.map(lambda resolved_model: list(resolved_model.variants)).value_or([])

    return _list_completions(ctx, prefix, list_variant_names)


def _list_completions(
    ctx: click.Context, prefix: str, list_names: Callable[[LLM], Iterable[str]]
) -> list[str]:
    try:
        with LLM(ctx.obj or live(project=ctx.meta.get("project"), refresh=False)) as llm:
            return [
                name
                for name in list_names(llm)
                if name.startswith(prefix) and re.fullmatch(_SHELL_SAFE_PATTERN, name)
            ]
    except ModelportError:
        return []
