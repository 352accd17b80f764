"""The attempts on one model: authorization, the rate limiter's slot, and the decision to retry."""

from collections.abc import Awaitable, Mapping
from typing import Any, Final

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.corrections import DUMMY_TOOL_CORRECTION, is_litellm_response
from ..domain.errors import Aborted, APIError, ModelportError
from ..domain.failures.retry import MAX_TOTAL_WAIT_S, compute_retry_delay, is_malformed_call_error
from ..domain.http import OUT_OF_DESCRIPTORS_MESSAGE, HttpRequest
from ..domain.request import Request
from .abort import Abort
from .attempt import Attempt
from .auth.authorizers import authorize_request, recover_credential
from .prepare import PreparedCall
from .rate_limiter import RateLimitTicket
from .session import Session
lazy from .corrector import RequestCorrector

_MAX_CREDENTIAL_RECOVERIES: Final = 64

# A signature or token may expire in the queue, so a request that waited longer is reauthorized.
_MAX_AUTHORIZATION_AGE_S: Final = 5.0


def build_descriptor_error() -> APIError:
    """Return the error for a lazy import or file read that failed because of the file descriptor limit."""
    return APIError(f"Could not load a module or file: {OUT_OF_DESCRIPTORS_MESSAGE}", retryable=True)


class RetryController:
    """The factory of attempts for one model, and their retry policy. `timeout_s` covers all attempts."""

    def __init__(
        self,
        session: Session,
        request: Request[Any],
        prepared_call: PreparedCall,
        model_name: str,
        abort: Abort,
        is_batch_item: bool,
    ) -> None:
        self._session = session
        self._is_batch_item = is_batch_item
        self.ticket = RateLimitTicket(
            session.limiter, request, prepared_call.resolved_model.route.model, is_batch_item
        )
        self._request = request
        self._abort = abort
        total_timeout_s = request.timeout_s or prepared_call.resolved_model.route.timeouts.total_s
        self._deadline = (
            None if total_timeout_s is None else session.services.clock.monotonic() + total_timeout_s
        )
        self._failure_count = 0
        self._total_wait_s = 0.0
        self._recovered_statuses: list[int | None] = []
        self._corrector: RequestCorrector | None = None
        self.prepared_call = prepared_call
        self.model_name = model_name
        self.attempt_count = 0

    async def create_attempt(self) -> Result[Attempt, ModelportError]:
        """Authorize the request, wait for a rate limiter slot, and return an unsent `Attempt`."""
        services, prepared_call = self._session.services, self.prepared_call
        authorization_result = await self._authorize_request()
        if is_successful(authorization_result) and not self.ticket.acquire_slot(
            authorization_result.unwrap()
        ):
            try:
                if await self._wait_for_slot() > _MAX_AUTHORIZATION_AGE_S:
                    authorization_result = await self._authorize_request()
            except ModelportError as error:
                return Failure(error.with_traceback(None))
        if not is_successful(authorization_result):
            return Failure(authorization_result.failure())
        if self._abort.aborted:
            return Failure(Aborted())
        self.attempt_count += 1
        for change in prepared_call.http_request.changes:
            services.log.debug("change", model=self.model_name, rule=change.rule, detail=change.detail)
        services.log.debug(
            "attempt.start",
            model=self.model_name,
            attempt=self.attempt_count,
            bytes=len(prepared_call.http_request.body),
        )
        return Success(
            Attempt(
                services.http,
                services.clock,
                services.random,
                prepared_call,
                authorization_result.unwrap(),
                self._deadline,
            )
        )

    def _authorize_request(self) -> Awaitable[Result[HttpRequest, ModelportError]]:
        authorizer, http_request = (
            self.prepared_call.resolved_model.authorizer,
            self.prepared_call.http_request,
        )
        return authorize_request(authorizer, http_request, self._request, (self._abort, self._deadline))

    async def _wait_for_slot(self) -> float:
        """Wait in the rate limiter's queue, and return the seconds waited."""
        get_monotonic_time = self._session.services.clock.monotonic
        started_at, max_output_tokens = get_monotonic_time(), self.prepared_call.settings.max_output_tokens
        deadline = None if self._is_batch_item else self._deadline
        try:
            await self.ticket.wait_for_slot(
                self._abort, max_output_tokens, MAX_TOTAL_WAIT_S - self._total_wait_s, deadline
            )
        except APIError:
            self._failure_count = self._request.retries  # A retry would only wait in the same queue.
            raise
        queued_s = get_monotonic_time() - started_at
        if not self._is_batch_item:
            self._total_wait_s = min(self._total_wait_s + queued_s, MAX_TOTAL_WAIT_S)
        elif self._deadline is not None:
            self._deadline += queued_s
        return queued_s

    def record_headers(self, headers: Mapping[str, str]) -> None:
        """Update the rate limiter from the response headers, and detect a LiteLLM proxy."""
        self.ticket.record_headers(headers)
        if is_litellm_response(headers):
            self._session.save_correction(self.prepared_call.resolved_model, DUMMY_TOOL_CORRECTION)

    def save_corrections(self) -> None:
        """Save this call's corrections for the model, since the server has accepted them."""
        if self._corrector is not None:
            self._corrector.save_corrections(self.prepared_call)

    async def prepare_retry(self, attempt: Attempt, error: ModelportError) -> bool:
        """Re-encode the request, refresh the credential or sleep for the backoff, according to `error`.

        Return `False` if the call must not be retried.
        """
        if isinstance(error, Aborted):
            return False
        if is_malformed_call_error(error):
            return self.reserve_retry()
        self._corrector = self._corrector or RequestCorrector(self._session, self._request)
        if self.prepared_call.is_generation and (
            corrected_call := await self._corrector.correct_request(self.prepared_call, error)
        ):
            self.prepared_call = corrected_call
            return True
        return await self._recover_credential(attempt, error) or await self.wait_for_retry(error)

    async def _recover_credential(self, attempt: Attempt, error: ModelportError) -> bool:
        # After a 401, each key may be refreshed once, and each key except the last may rotate to the next.
        max_recoveries = 2 * self.prepared_call.resolved_model.key_count - 1
        if (error.status == 401 and self._recovered_statuses.count(401) >= max_recoveries) or len(
            self._recovered_statuses
        ) >= _MAX_CREDENTIAL_RECOVERIES:
            return False
        self._recovered_statuses.append(error.status)
        is_recovered = await recover_credential(
            self.prepared_call.resolved_model.authorizer,
            attempt.sent_request,
            error,
            (self._abort, self._deadline),
        )
        return is_recovered or self._abort.aborted

    def reserve_retry(self) -> bool:
        """Count a retry without backoff, for invalid model output. Return `False` if no retry remains."""
        self._failure_count += 1
        is_past_deadline = (
            self._deadline is not None and self._session.services.clock.monotonic() >= self._deadline
        )
        return self._failure_count <= self._request.retries and not is_past_deadline

    async def wait_for_retry(self, error: ModelportError) -> bool:
        """Sleep for the backoff. Return `False` if no retry remains or the backoff exceeds the deadline."""
        services = self._session.services
        self._failure_count += 1
        delay_s = compute_retry_delay(
            error,
            attempt=self._failure_count,
            retries=self._request.retries,
            waited_s=self._total_wait_s,
            jitter=services.random.fraction(),
        )
        if delay_s is not None and self._deadline and services.clock.monotonic() + delay_s >= self._deadline:
            delay_s = None
        self.ticket.record_failure(error, will_retry=delay_s is not None)
        if delay_s is None:
            return False
        services.log.info(
            "attempt.retry", model=self.model_name, attempt=self.attempt_count, delay_s=round(delay_s, 3)
        )
        self._total_wait_s += delay_s
        await services.clock.sleep(delay_s, services.runtime, self._abort)
        return True
