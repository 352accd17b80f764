"""One client's services and caches."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from returns.result import Failure, Result, Success

from ..domain.corrections import CorrectedModel, Correction, apply_correction
from ..domain.errors import InvalidRequest, ModelportError
from ..domain.ids import ProviderID
from ..domain.model import Model, Provider
from ..domain.providers.state import make_provider_not_found_error
from ..domain.wire.encoder import RequestEncoder
from .plugin import ResolvedModel
from .rate_limiter import RateLimiter
from .recovery import CircuitBreaker
from .registry import ModelRegistry
from .services import Services
from .toolset import ToolsetCache
lazy from .auth.method import Authorization


class Session:
    """The state that a client's calls share. `model` is the client's default, and overrides the config's."""

    def __init__(self, services: Services, model: str | None = None) -> None:
        self.services = services
        self.model = model
        self.registry = ModelRegistry(services)
        self.toolsets = ToolsetCache(services.schemas, services.log)
        self.encoder = RequestEncoder()
        self.limiter = RateLimiter(services.runtime, services.clock, services.log, services.limits)
        self.breaker = CircuitBreaker(services.clock, services.log, self.limiter.get_mutex)
        # The logins in progress, by provider.
        self.pending_logins: dict[ProviderID, Authorization] = {}
        self._corrected_models: WeakKeyDictionary[ResolvedModel, CorrectedModel] = WeakKeyDictionary()

    async def get_default_model(self) -> Result[Model, ModelportError]:
        """Return the model that is used when `Request.model` is `None`."""
        return await (
            self.registry.get_default_model() if self.model is None else self.registry.get_model(self.model)
        )

    async def list_all_providers(self) -> Result[Mapping[ProviderID, Provider], ModelportError]:
        """Return the providers that the config allows, with or without a credential."""
        index_result = await self.registry.load_index()
        if isinstance(index_result, Failure):
            return index_result
        states = await index_result.unwrap().load_states()
        return Success({provider_id: state.provider for provider_id, state in states.items()})

    async def resolve_provider_id(self, name: str) -> Result[ProviderID, ModelportError]:
        """Return the provider id that equals `name`, or else its stripped lowercase form."""
        if not isinstance(name, str):
            return Failure(InvalidRequest(f"`name` must be a provider id, got {type(name).__name__}."))
        index_result = await self.registry.load_index()
        if isinstance(index_result, Failure):
            return index_result
        for provider_id in map(ProviderID, (name, name.strip().lower())):
            if index_result.unwrap().get_state(provider_id) is not None:
                return Success(provider_id)
        return Failure(make_provider_not_found_error(name, index_result.unwrap().inputs))

    def get_corrected_model(self, resolved_model: ResolvedModel) -> CorrectedModel:
        """Return the profile and encoding context of `resolved_model`, with the saved corrections."""
        corrected_model = self._corrected_models.get(resolved_model)
        if corrected_model is None:
            base_model = CorrectedModel(resolved_model.profile, resolved_model.encoding_context)
            corrected_model = self._corrected_models.setdefault(resolved_model, base_model)
        return corrected_model

    def save_correction(self, resolved_model: ResolvedModel, correction: Correction) -> None:
        """Apply `correction` to this client's later calls to `resolved_model`."""
        corrected_model = self.get_corrected_model(resolved_model)
        if correction not in corrected_model.corrections:
            self._corrected_models[resolved_model] = apply_correction(corrected_model, correction)
