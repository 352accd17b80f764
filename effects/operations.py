"""The operations other than generation: embeddings and token counts. Each request runs as a `ModelCall`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from decimal import Decimal
from typing import Any, Final

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Result

from ..domain.context.estimate import estimate_tokens
from ..domain.errors import APIError, InvalidRequest, ModelportError, returns_result, unwrap
from ..domain.http import HttpRequest, mask_secrets
from ..domain.ids import ProtocolID
from ..domain.jsontext import as_object, decode_json, encode_json, is_error_value
from ..domain.jsonvalue import JsonObject, merge_objects
from ..domain.messages import user
from ..domain.reply import Reply
from ..domain.request import HookContext, Hooks, Request, Settings, check_request
from ..domain.usage import Usage, add_costs
from ..domain.wire.draft import Draft
from ..domain.wire.embeddings import (
    Embeddings,
    EmbeddingSettings,
    parse_embedding_settings,
    parse_texts,
    parse_vectors,
    select_embedding_api,
    split_texts,
)
from ..domain.wire.encoder import build_url
from ..domain.wire.fields import build_request_headers
from ..domain.wire.token_count import TokenCount, build_count_request, is_endpoint_missing, parse_token_count
from .abort import Abort, LinkedAbort, check_abort
from .call import ModelCall
from .plugin import ResolvedModel
from .prepare import PreparedCall, apply_hooks, prepare_call
from .rate_limiter import RateLimiter
from .recovery import CircuitBreaker, ConsumerCapabilities
from .session import Session

_MAX_CONCURRENT_REQUESTS: Final = 8


class _JsonDecoder:
    """A decoder that stores a JSON response in `body`, and its billed token count in the draft."""

    _draft: Draft

    def __init__(self, get_token_count: Callable[[JsonObject], object] = lambda _body: None) -> None:
        self._get_token_count = get_token_count
        self.body: JsonObject = {}

    def attach_draft(self, draft: Draft) -> _JsonDecoder:
        self._draft = draft
        return self

    def frame(self, name: bytes, data: bytes) -> None:
        raise ValueError("Expected one JSON document, got an event stream.")

    def whole(self, body: bytes) -> None:
        self.body = as_object(decode_json(body))
        if is_error_value(self.body.get("error")):
            self._draft.failure = body
        elif isinstance(token_count := self._get_token_count(self.body), int | float):
            self._draft.usage = Usage(int(token_count))


async def _send_request(
    session: Session, request: Request[Any], prepared_call: PreparedCall, decoder: _JsonDecoder, abort: Abort
) -> Result[Reply[Any], ModelportError]:
    """Send `prepared_call` with credentials, retries and rate limits, and fill `decoder.body`."""
    codec = evolve(prepared_call.resolved_model.codec, name=ProtocolID("JSON"), decoder=decoder.attach_draft)
    prepared_call = evolve(
        prepared_call, resolved_model=evolve(prepared_call.resolved_model, codec=codec), is_generation=False
    )
    call = ModelCall(
        session,
        request,
        abort,
        consumer=ConsumerCapabilities(reads_events=False),
        prepared_call=prepared_call,
    )
    while await call.next_events():
        pass
    assert call.outcome is not None
    return call.outcome


@contextmanager
def _link_abort(abort: Abort | None, close_signal: Abort) -> Iterator[Abort]:
    """Yield a signal that is aborted by `abort`, by `close_signal` and at the end of the block."""
    check_abort(abort)
    linked_abort = LinkedAbort(close_signal, abort)
    linked_abort.link_parents()
    try:
        yield linked_abort
    finally:
        linked_abort.abort()
        linked_abort.unlink_parents()


class _EmbeddingRun:
    """The concurrent requests of one `embed` call. The first failure aborts the other requests."""

    def __init__(
        self,
        session: Session,
        request: Request[Any],
        resolved_model: ResolvedModel,
        settings: EmbeddingSettings,
        abort: Abort,
    ) -> None:
        self._session = session
        self._request = request
        self._resolved_model = resolved_model
        self._settings = settings
        self._abort = abort
        self._embedding_api = select_embedding_api(resolved_model.route)
        self._pending_batches: list[tuple[int, list[str]]] = []
        self._vectors_by_batch_index: dict[int, list[list[float]]] = {}
        self._outcomes: list[Reply[Any] | ModelportError] = []
        self._errors: list[ModelportError] = []

    async def embed_texts(self, texts: list[str]) -> Embeddings:
        """Return the embeddings, or raise the first `ModelportError` with the totals that were billed."""
        self._pending_batches = list(enumerate(split_texts(texts, self._embedding_api)))[::-1]
        worker_count = min(len(self._pending_batches), _MAX_CONCURRENT_REQUESTS)
        await self._session.services.runtime.gather_results([self._run_worker] * worker_count)
        usage = sum([outcome.usage for outcome in self._outcomes], Usage())
        cost: Decimal | None = Decimal(0)
        for outcome in self._outcomes:
            cost = add_costs(cost, outcome.cost)
        if self._errors:
            error = self._errors[0]
            raise evolve(error, usage=usage, cost=cost, messages=(), partial=None) from error.__cause__
        return Embeddings(
            [*self._vectors_by_batch_index[index] for index in sorted(self._vectors_by_batch_index)],
            usage,
            cost,
        )

    async def _run_worker(self) -> None:
        while not self._errors:
            try:
                index, texts = self._pending_batches.pop()
            except IndexError:
                return
            try:
                self._vectors_by_batch_index[index] = await self._embed_batch(texts)
            except ModelportError as error:
                self._errors.append(error)
                self._abort.abort()

    async def _embed_batch(self, texts: list[str]) -> list[list[float]]:
        request = evolve(self._request, messages=[user(text) for text in texts])
        prepared_call = await self._prepare_batch(request, texts)
        decoder = _JsonDecoder(lambda body: self._embedding_api.decode_response(body)[1])
        outcome = await _send_request(self._session, request, prepared_call, decoder, self._abort)
        if not is_successful(outcome):
            error = outcome.failure()
            self._outcomes.append(error)
            if type(error) is APIError and error.status in (404, 405, 501):
                hint = "Check that the provider serves embeddings for this model."
                raise evolve(error, message=f"{error.message} {hint}")
            raise error
        reply = outcome.unwrap()
        self._outcomes.append(reply)
        try:
            return parse_vectors(
                self._embedding_api.decode_response(decoder.body)[0], len(texts), self._settings.dimensions
            )
        except ValueError as parse_error:
            message = mask_secrets(f"{reply.model.ref} {parse_error}")
            raise APIError(message, 200, False, request_id=reply.request_id) from None

    async def _prepare_batch(self, request: Request[Any], texts: list[str]) -> PreparedCall:
        session, resolved_model, route = self._session, self._resolved_model, self._resolved_model.route
        path, body = self._embedding_api.encode_request(route, texts, self._settings)
        # The other hooks edit the system prompt and the sampling settings, which this request lacks.
        hooks = [
            Hooks(headers=hook_set.headers) for hook_set in resolved_model.hooks + session.services.hooks
        ]
        context = HookContext(request, route.model, route.provider)
        _, settings, headers = await apply_hooks(hooks, context, (), Settings(), session.services.runtime)
        http_request = HttpRequest(
            build_url(evolve(route, base_url=route.base_url.removesuffix("/chat/completions")), path),
            build_request_headers(route, request, headers),
            encode_json(merge_objects(body, request.options)),
        )
        toolset = unwrap(session.toolsets.get_toolset(request, resolved_model.profile.dialect, ()))
        return PreparedCall(
            resolved_model,
            http_request,
            toolset,
            settings,
            session.get_corrected_model(resolved_model),
            False,
        )


@returns_result
async def embed_texts(
    session: Session,
    texts: object,
    model: str | None,
    *,
    dimensions: int | None,
    input_type: str | None,
    timeout_s: float | None,
    retries: int,
    options: JsonObject | None,
    headers: Mapping[str, str] | None,
    abort: Abort | None,
    close_signal: Abort,
) -> Embeddings:
    """Return the embeddings of `texts`. The parameters are those of `LLM.embed`."""
    parsed_texts, settings = parse_texts(texts), parse_embedding_settings(dimensions, input_type, options)
    model = session.model if model is None else model
    if model is None:
        raise InvalidRequest("`model` is required, for example model='openai/text-embedding-3-small'.")
    request: Request[Any] = Request(
        parsed_texts[0],
        model=model,
        timeout_s=timeout_s,
        retries=retries,
        options=settings.options,
        headers=headers,
    )
    check_request(request)
    with _link_abort(abort, close_signal) as linked_abort:
        resolved_model = unwrap(await session.registry.resolve_model(model, linked_abort, timeout_s))
        run = _EmbeddingRun(session, request, resolved_model, settings, linked_abort)
        return await run.embed_texts(parsed_texts)


@returns_result
async def count_request_tokens(
    session: Session, request: Request[Any], abort: Abort | None, close_signal: Abort
) -> TokenCount:
    """Return the provider's count of the input tokens of `request`, or else the estimate."""
    request = evolve(request, stream=False, fallbacks=())
    with _link_abort(abort, close_signal) as linked_abort:
        prepared_call = unwrap(await prepare_call(session, request, linked_abort))
        route, decoder = prepared_call.resolved_model.route, _JsonDecoder()
        # A backend that only streams, such as ChatGPT's, has no counting endpoint.
        if not prepared_call.is_streaming and (
            http_request := build_count_request(route, prepared_call.http_request)
        ):
            outcome = await _send_request(
                _copy_session_with_own_limiter(session),
                request,
                evolve(prepared_call, http_request=http_request),
                decoder,
                linked_abort,
            )
            if not is_successful(outcome) and not is_endpoint_missing(outcome.failure()):
                raise outcome.failure()
    if (token_count := parse_token_count(decoder.body)) is not None:
        return TokenCount(token_count, exact=True)
    return TokenCount(estimate_tokens(request, route.model), exact=False)


def _copy_session_with_own_limiter(session: Session) -> Session:
    """Return `session` with a new limiter and breaker. Counting is free, and has separate rate limits."""
    session_copy, services = copy(session), session.services
    session_copy.limiter = RateLimiter(services.runtime, services.clock, services.log, None)
    session_copy.breaker = CircuitBreaker(services.clock, services.log, session_copy.limiter.get_mutex)
    return session_copy
