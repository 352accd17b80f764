"""`Layer`, the set of services from which a client is built, and its two factories."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen
lazy import httpx

from ..adapters.schemas import JsonSchemaCompiler
from ..adapters.system import (
    LoopbackListenerFactory,
    ProcessEnvironment,
    StructLog,
    SubprocessRunner,
    SystemClock,
    SystemRandom,
)
from ..effects.services import Http, Services, StaticServices
lazy from ..adapters.auth.stores import FileAuthStore, MemoryAuthStore
lazy from ..adapters.catalog.sources import FixedCatalog, LiveCatalog
lazy from ..adapters.cloud.sources import NoCloudCredentialSource, SdkCloudCredentialSource
lazy from ..adapters.config import FileConfig, FixedConfig
lazy from ..adapters.plugins.entry_points import EntryPointPlugins
lazy from ..adapters.plugins.fixed import FixedPlugins
lazy from ..adapters.recent import FileRecentStore, MemoryRecentStore

type Transport = httpx.BaseTransport | httpx.AsyncBaseTransport


@frozen(kw_only=True, eq=False, repr=False)
class Layer(StaticServices):
    """The services of a client, without connections. It is picklable, and clients can share it.

    `attrs.evolve(layer, clock=...)` replaces one service. `transport` is an httpx transport, or `None`
    (the default) for libcurl. `wrap_http` receives a client's `Services` and returns the `Http` to use.
    """

    transport: Transport | None = None
    wrap_http: Callable[[Services], Http] | None = None

    def __attrs_post_init__(self) -> None:
        for name, function in (("base_prompt", self.base_prompt), ("wrap_http", self.wrap_http)):
            if function is not None and not callable(function):
                raise TypeError(f"`Layer.{name}` must be a function or None, got {type(function).__name__}.")
        if not hasattr(self.plugins, "load"):
            raise TypeError(
                "`Layer.plugins` must be a plugin source, such as FixedPlugins([plugin]), "
                f"got {type(self.plugins).__name__}."
            )


def live(
    config: Mapping[str, Any] | None = None,
    project: str | os.PathLike[str] | None = None,
    transport: Transport | None = None,
    refresh: bool = True,
) -> Layer:
    """Return a layer that uses the process environment, the user's files and the network.

    `config` has the schema of `opencode.json`, and overrides every config file. `project` is a directory or
    file with a trusted config. `transport` replaces libcurl with an httpx transport. `refresh=False`
    disables catalog downloads. A pickled layer contains `config` but no environment variable: the process
    that unpickles it reads its own environment.
    """
    if not isinstance(project, str | os.PathLike | None):
        raise TypeError(f"`project` must be a path or None, got {type(project).__name__}.")
    env = ProcessEnvironment()
    return Layer(
        config=FileConfig(config, project, env),
        catalog=LiveCatalog(env, refresh),
        recent=FileRecentStore(env),
        auth=FileAuthStore(env),
        cloud=SdkCloudCredentialSource(env),
        plugins=EntryPointPlugins(env),
        transport=transport,
        **_build_common_services(env),
    )


def isolated(
    config: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    catalog: Mapping[str, Any] | None = None,
    transport: Transport | None = None,
) -> Layer:
    """Return a layer that reads no user file, environment variable or cloud credential, and writes no file.

    `config` has the schema of `opencode.json`, and `env` replaces the environment; both default to empty.
    `catalog` has the schema of models.dev's `api.json`, and defaults to the bundled snapshot. `transport`
    replaces libcurl with an httpx transport.
    """
    if not isinstance(env, Mapping | None):
        raise TypeError(f"`env` must be a dict of strings or None, got {type(env).__name__}.")
    env = dict(env or {})
    return Layer(
        config=FixedConfig(config, env),
        catalog=FixedCatalog(catalog),
        recent=MemoryRecentStore(),
        auth=MemoryAuthStore(),
        cloud=NoCloudCredentialSource(),
        plugins=FixedPlugins(),
        transport=transport,
        **_build_common_services(env),
    )


def _build_common_services(env: Mapping[str, str]) -> dict[str, Any]:
    """Return the services of both layers. They do no I/O until a call, a login or the config uses them."""
    return {
        "env": env,
        "commands": SubprocessRunner(env),
        "listeners": LoopbackListenerFactory(),
        "schemas": JsonSchemaCompiler(),
        "clock": SystemClock(),
        "random": SystemRandom(),
        "log": StructLog(),
    }
