"""`modelport plugin`."""

from collections.abc import Sequence

import click

from ..adapters.plugins.install import install_plugin
from ..domain.errors import unwrap
from ..domain.http import mask_url
from ..layers.layer import Layer
from .output import print_diagnostic


@click.group()
def plugin() -> None:
    """Install provider plugins."""


@plugin.command()
@click.argument("packages", nargs=-1, required=True)
@click.pass_context
def install(ctx: click.Context, packages: Sequence[str]) -> None:
    """Install PACKAGES, each a name, a path or a URL, in modelport's environment.

    A plugin runs with your permissions and can read your keys, so install only trusted plugins.
    """
    layer: Layer = ctx.obj()
    for package in packages:
        print_diagnostic(f"Installing {mask_url(package)} ...")
        unwrap(install_plugin(package, layer.env))
    print_diagnostic(
        "Installed. `modelport providers --all` lists new providers, and reports plugins that fail to load."
    )
