"""The scripted model."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from threading import Lock
from typing import Any, Final, Self

from attrs import evolve, frozen
from msgspec.structs import replace
from returns.result import Failure, Result, Success

from ...adapters.auth.stores import MemoryAuthStore
from ...domain.auth.tokens import build_key_entry
from ...domain.catalog.entries import ProviderEntry
from ...domain.catalog.index import Catalog
from ...domain.catalog.models import build_models
from ...domain.errors import APIError, ModelportError
from ...domain.http import SECRET_MASK, HttpRequest
from ...domain.ids import ModelID, ProviderID
from ...domain.model import MODALITIES
from ...domain.providers.packages import PACKAGES_BY_NAME, Package, normalize_package_name
from ...domain.request import Request
from ...domain.wire.codec import BUILTIN_PROTOCOLS
from ...effects.abort import Abort
from ...effects.plugin import Loaded, LoaderContext, Plugin
from ...effects.providers.builtin import BUILTIN_PLUGIN
from ...effects.services import CatalogSource, HttpResponse, InstalledPlugins, Services
from ...layers.layer import Layer, isolated
from ..clock import FakeClock, NoJitter
from ..playback import PlaybackResponse
from .codec import ScriptedRequest, Sent, build_scripted_codec, decode_request
from .steps import Step, Turn, build_response, to_steps

SCRIPTED_PROVIDER_ID: Final = "scripted"
_DEFAULT_MODEL_ENTRY: Final = {
    **dict.fromkeys(("temperature", "tool_call", "reasoning", "attachment", "structured_output"), True),
    "modalities": {"input": sorted(MODALITIES), "output": ["text"]},
}


class _DefaultingProviderMap(dict[ProviderID, ProviderEntry]):
    """A mapping that lists the known providers, and creates an entry for any other id."""

    def __contains__(self, name: object) -> bool:
        return True

    def get(self, name: ProviderID, _default: object = None, /) -> ProviderEntry:
        return super().get(name) or ProviderEntry(name)


class _DefaultingModelMap(dict[str, Any]):
    """A mapping that lists active models and resolves retired ones. Others get `_DEFAULT_MODEL_ENTRY`."""

    def __init__(self, provider: ProviderID, catalog: Catalog) -> None:
        self._entries = catalog.models(provider)
        self._models = build_models(provider, catalog)
        super().__init__({str(name): entry for name, entry in self._entries.items() if name in self._models})

    def __missing__(self, name: str) -> Any:
        if entry := self._entries.get(ModelID(name)):
            return replace(entry, status=None)
        if name in self._models:  # A mode of a listed model, which is derived from that model's entry.
            raise KeyError(name)
        return _DEFAULT_MODEL_ENTRY


@frozen
class DefaultingCatalogSource:
    """A catalog source that extends `base_source` with a default entry for any other name."""

    base_source: CatalogSource

    def load(self) -> Catalog:
        base_catalog = self.base_source.load()
        return Catalog(
            _DefaultingProviderMap(base_catalog.providers),
            lambda name: _DefaultingModelMap(name, base_catalog),
        )


@frozen
class ScriptedPluginSource:
    """A plugin source that replaces every codec, and the loader of every package in `catalog_source`."""

    catalog_source: CatalogSource

    def load(self, packages: Sequence[str] = ()) -> InstalledPlugins:
        catalog_packages = {
            normalize_package_name(entry.npm): Package()
            for entry in self.catalog_source.load().providers.values()
        }
        plugin = Plugin(
            name=SCRIPTED_PROVIDER_ID,
            packages={
                name: evolve(package, loader=SCRIPTED_PROVIDER_ID)
                for name, package in {**catalog_packages, **PACKAGES_BY_NAME}.items()
            },
            loaders=dict.fromkeys((SCRIPTED_PROVIDER_ID, *BUILTIN_PLUGIN.loaders), _load_provider),
            codecs=[build_scripted_codec(protocol) for protocol in BUILTIN_PROTOCOLS],
        )
        return InstalledPlugins((plugin,))


async def _load_provider(context: LoaderContext) -> Result[Loaded, ModelportError]:
    route = evolve(context.route, base_url=f"https://{SCRIPTED_PROVIDER_ID}.invalid")
    return Success(Loaded(route, _TaggingAuthorizer(str(route.model.ref))))


@frozen
class _TaggingAuthorizer:
    """An authorizer that attaches the model's name and the caller's request instead of a credential."""

    model_name: str

    async def authorize(
        self, http: HttpRequest, request: Request[Any]
    ) -> Result[HttpRequest, ModelportError]:
        return Success(
            ScriptedRequest(
                http.url,
                http.headers,
                http.body,
                http.changes,
                model_name=self.model_name,
                original_request=request,
            )
        )

    async def recover(self, sent: HttpRequest, error: ModelportError) -> bool:
        return False


_DEFAULT_CONFIG: Final = {
    "model": f"{SCRIPTED_PROVIDER_ID}/model",
    "small_model": f"{SCRIPTED_PROVIDER_ID}/small",
}
# One lock for all scripts, so that a script is picklable.
_TURN_LOCK: Final = Lock()


class ScriptExhausted(AssertionError):
    """A request arrived after the last turn. It is raised, so that no retry or fallback can suppress it."""


class ScriptedModel:
    """A model that responds to each request with the next of `turns`, for any model name.

    A turn is a step, a list of steps, or a function from `Sent` to either. Each retry also consumes a turn.
    `then` is the turn for every request after the last of `turns`. `sent` lists the requests, and `clock`
    is the fake clock of this model's layers.
    """

    def __init__(self, *turns: Turn, then: Turn | None = None) -> None:
        self._turns: deque[Turn] = deque()
        self._default_turn = None if then is None else _validate_turn(then)
        self._call_count = 0
        self._open_request_numbers: set[int] = set()
        self.sent: list[Sent] = []
        self.clock = FakeClock()
        self.add(*turns)

    def add(self, *turns: Turn) -> Self:
        """Append `turns` to the script."""
        self._turns.extend([_validate_turn(turn) for turn in turns])
        return self

    @property
    def remaining(self) -> int:
        """The number of unconsumed turns."""
        return len(self._turns)

    @property
    def open_streams(self) -> int:
        """The number of responses that clients have not closed."""
        return len(self._open_request_numbers)

    def layer(
        self,
        config: Mapping[str, Any] | None = None,
        catalog: Mapping[str, Any] | None = None,
        *,
        real_time: bool = False,
    ) -> Layer:
        """Return an isolated layer in which this script serves every model, by default `scripted/model`.

        `config` and `catalog` are as in `layers.isolated`. With `real_time`, the real clock is used.
        """
        base_layer = isolated({**_DEFAULT_CONFIG, **(config or {})}, catalog=catalog)
        return evolve(
            base_layer,
            catalog=DefaultingCatalogSource(base_layer.catalog),
            plugins=ScriptedPluginSource(base_layer.catalog),
            auth=MemoryAuthStore(
                dict.fromkeys(base_layer.catalog.load().providers, build_key_entry(SECRET_MASK, {}))
            ),
            clock=base_layer.clock if real_time else self.clock,
            random=NoJitter(),
            prefers_streaming=True,
            wrap_http=partial(_ScriptedHttp, self),
        )

    def _build_playback(
        self, sent_request: Sent, services: Services, abort: Abort | None
    ) -> PlaybackResponse:
        request_number, steps = self._pop_turn(sent_request)
        response = build_response(steps, sent_request, self._generate_call_id)
        self._open_request_numbers.add(request_number)
        on_close = partial(self._open_request_numbers.discard, request_number)
        return PlaybackResponse(
            response.status, response.headers, response.playback_items, services, abort, on_close
        )

    def _pop_turn(self, sent_request: Sent) -> tuple[int, tuple[Step, ...]]:
        with _TURN_LOCK:
            self.sent.append(sent_request)
            request_number = len(self.sent)
            turn = self._turns.popleft() if self._turns else self._default_turn
            previous_request = self.sent[-2] if request_number > 1 else None
        if turn is None:
            is_repeated = (
                previous_request is not None
                and previous_request.request is sent_request.request
                and previous_request.messages == sent_request.messages
            )
            retry_hint = (
                " It repeats the previous request: to disable retries, set retries=0." if is_repeated else ""
            )
            raise ScriptExhausted(
                f"The script has no turn for request {request_number}, to {sent_request.model}, "
                f"which ends with {sent_request.text!r:.200}.{retry_hint} "
                "Add a turn, or pass then= as the default."
            )
        return request_number, to_steps(turn(sent_request) if callable(turn) else turn)

    def _generate_call_id(self) -> str:
        with _TURN_LOCK:
            self._call_count += 1
            return f"call_{self._call_count}"


def _validate_turn(turn: Turn) -> Turn:
    if isinstance(turn, type):
        raise TypeError(f"A script turn must be an instance, such as {turn.__name__}(...), not the class.")
    return turn if callable(turn) else to_steps(turn)


@frozen
class _ScriptedHttp:
    model: ScriptedModel
    services: Services

    async def send(
        self, request: HttpRequest, *, timeout_s: float | None, abort: Abort | None = None
    ) -> Result[HttpResponse, ModelportError]:
        if not isinstance(request, ScriptedRequest):
            return Failure(
                APIError("A scripted layer serves only model calls, and sends no network request.")
            )
        return await self.model._build_playback(
            decode_request(request), self.services, abort
        ).wait_for_headers(timeout_s)

    async def aclose(self) -> None:
        """Do nothing: there are no connections."""
