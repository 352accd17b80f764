"""One HTTP request to a model: send it, read the response within the timeouts, and record the outcome."""

import re
from math import inf
from typing import Any, Final

from attrs import evolve
from returns.result import Success

from ..domain.changes import Change
from ..domain.errors import Aborted, APIError, ModelportError, Timeout
from ..domain.events import Event, FinishReason
from ..domain.failures.classify import classify_error, get_rate_limit_headers, get_request_id
from ..domain.failures.transient import MAX_ERROR_BYTES
from ..domain.http import HttpRequest, mask_secrets
from ..domain.ids import OPENAI_CHAT
from ..domain.jsonvalue import FrozenDict
from ..domain.pricing import compute_response_cost
from ..domain.reply import Reply, Tried
from ..domain.transforms.normalize import AFTER_REJECTION_KEY
from ..domain.usage import Usage
from ..domain.wire.draft import Draft
from ..domain.wire.parser import ResponseParser
from ..domain.wire.sse import SizeLimitError
from ..domain.wire.streaming import KEEP_ALIVE_TIMEOUT_FACTOR, compute_header_timeout
from .abort import Abort
from .prepare import PreparedCall
from .services import Clock, Http, HttpResponse, Random
lazy from ..domain.wire.embeddings import parse_header_usage
lazy from ..domain.wire.markup.draft import MarkupDraft
lazy from ..domain.wire.stop import StopFilter

_ERROR_BODY_TIMEOUT_S: Final = 10.0
# These models emit markup tags only if prompted to. The pattern excludes distilled open models.
_PROPRIETARY_MODEL_PATTERN: Final = re.compile(
    r"(?!.*(?:qwen|glm|distill))(?:.*[/.])?(?:claude|(?:chat)?gpt-\d|o\d|gemini|grok|nova)"
)


def _create_draft(prepared_call: PreparedCall, id_seed: str) -> Draft:
    """Return the draft for one response. It scans the text for markup if the model may emit any."""
    toolset, settings, route = (
        prepared_call.toolset,
        prepared_call.settings,
        prepared_call.resolved_model.route,
    )
    draft_arguments = (
        id_seed,
        toolset.repair_call,
        settings.max_output_tokens,
        settings.options.get("n") not in (None, 1),
    )
    model_name = f"{route.wire_id} {route.model.id}".lower()
    tools = () if toolset.forbids_calls else toolset.visible_tools.tools
    reads_reasoning = route.protocol == OPENAI_CHAT
    if not (tools or reads_reasoning) or _PROPRIETARY_MODEL_PATTERN.match(model_name):
        return Draft(*draft_arguments)
    schemas = {tool.name: tool.schema for tool in tools}
    return MarkupDraft(
        *draft_arguments, model_name=model_name, schemas=schemas, reads_reasoning=reads_reasoning
    )


class Attempt:
    """One request and response. It has ended once `finish` or `error` is set. `deadline` is monotonic.

    If `should_batch_reads` is set, the response may delay the data after the first token.
    """

    def __init__(
        self,
        http: Http,
        clock: Clock,
        random: Random,
        prepared_call: PreparedCall,
        http_request: HttpRequest,
        deadline: float | None,
    ) -> None:
        self._http = http
        self._clock = clock
        self._get_monotonic_time = clock.monotonic
        self._route = prepared_call.resolved_model.route
        self._convert_error = prepared_call.resolved_model.convert_error
        self._codec = prepared_call.resolved_model.codec
        self._is_generation = prepared_call.is_generation
        self._deadline = deadline
        self._header_timeout_s = compute_header_timeout(self._route.timeouts, prepared_call.is_streaming)
        settings = prepared_call.settings
        self._draft = _create_draft(prepared_call, random.token(6))
        if not prepared_call.replays_opaque_parts:
            self._draft.native[AFTER_REJECTION_KEY] = True
        self._started_at = self._get_monotonic_time()
        self._idle_s = 0.0
        self._stop_filter = StopFilter(settings.client_stop) if settings.client_stop else None
        self._has_server_stop = "stopSequences" in settings.options
        # Whether a stop sequence ended the reply before the server did, so that its usage is incomplete.
        self._is_interrupted = False
        self._stream: tuple[HttpResponse, ResponseParser] | None = None
        self.sent_request = http_request
        self.should_batch_reads = False
        self.response: HttpResponse | None = None
        self.first_token_s: float | None = None
        self.finish: FinishReason | None = None
        self.error: ModelportError | None = None

    @property
    def provider_tool_names(self) -> list[str]:
        """The names of the tools that the provider has started to execute."""
        return self._draft.provider_tool_names

    @property
    def char_count(self) -> int:
        """The number of received characters of text, reasoning and tool arguments."""
        return self._draft.char_count

    def may_have_matched_stop(self, reply: Reply[Any]) -> bool:
        """Return whether a stop sequence can have ended `reply`. Most protocols do not report it."""
        if self._stop_filter is not None:
            return self._stop_filter.is_stopped
        return self._has_server_stop and reply.finish == "stop" and reply.usage.output > reply.usage.reasoning

    def set_block_id_suffix(self, suffix: str) -> None:
        """Append `suffix` to the id of each text and reasoning block."""
        self._draft.block_id_suffix = suffix

    async def send_request(self, abort: Abort) -> None:
        """Send the request and wait for the headers. For an error status, also read the body."""
        request, timeouts = self.sent_request, self._route.timeouts
        if request.connect_timeout_s != timeouts.connect_s:
            request = evolve(request, connect_timeout_s=timeouts.connect_s)
        timeout_s = self._clamp_to_deadline(self._header_timeout_s, self._started_at)
        send_result = await self._http.send(request, timeout_s=timeout_s, abort=abort)
        if not isinstance(send_result, Success):
            self._handle_transport_error(send_result.failure())
            return
        response = self.response = send_result.unwrap()
        if 200 <= response.status < 300:
            self._stream = (
                response,
                ResponseParser(self._codec, self._draft, response.headers.get("content-type", "")),
            )
            return
        body = await self._read_error_body(response)
        self.error = Aborted() if abort.aborted else self._classify_error(response, body)

    async def read_events(self) -> list[Event]:
        """Read one chunk and return its events. The list may be empty."""
        assert self._stream is not None
        response, parser = self._stream
        draft = self._draft
        started_at = self._get_monotonic_time()
        timeout_s = self._route.timeouts.chunk_s
        if self._idle_s or self._deadline is not None:
            timeout_s = self._clamp_read_timeout(timeout_s, started_at)
        if timeout_s == 0:
            self._handle_transport_error(Timeout("The timeout expired before the next read."))
        elif not isinstance(read_result := await response.read(timeout_s), Success):
            self._idle_s += self._get_monotonic_time() - started_at
            self._handle_transport_error(read_result.failure())
        elif chunk := read_result.unwrap():
            try:
                self._idle_s = (
                    0.0
                    if parser.parse_chunk(chunk)
                    else self._idle_s + self._get_monotonic_time() - started_at
                )
            except SizeLimitError as error:
                hint = "Decrease `max_output_tokens`, or check the provider's baseURL."
                self.error = self._make_error(f"sent a response that is too large. {error} {hint}", False)
            except ValueError as parse_error:
                self.error = self._make_error(
                    f"sent a response that is not {self._codec.name}: {parse_error}", True
                )
            if draft.ended or draft.failure is not None:
                self._record_outcome(response, parser, None)
        else:
            self._handle_end_of_body(response, parser)
        if self.first_token_s is None and draft.events:
            self.first_token_s = self._get_monotonic_time() - self._started_at
            # A stop sequence must end the generation immediately.
            if self.should_batch_reads and self._stop_filter is None and hasattr(response, "batch_reads"):
                response.batch_reads(self.first_token_s)
        if self._stop_filter is not None:
            return self._apply_stop_sequences(self._stop_filter)
        return draft.take_events()

    def _apply_stop_sequences(self, stop_filter: StopFilter) -> list[Event]:
        """Return the pending events up to the first stop sequence, which ends the attempt."""
        draft = self._draft
        events = stop_filter.filter_events(draft.take_events())
        if stop_filter.is_stopped:
            self._is_interrupted = self.finish is None
            draft.complete()
            events += stop_filter.filter_events(draft.take_events())
            message = stop_filter.truncate_message(draft.to_message(self._route.origin))
            self.finish, self.error = "tool-calls" if message.tool_calls else "stop", None
        return events

    def close_open_blocks(self) -> list[Event]:
        """Return the events that end the open blocks of a failed attempt."""
        self._draft.abort()
        events = self._draft.take_events()
        return events if self._stop_filter is None else self._stop_filter.filter_events(events)

    def build_reply(self, tried_models: tuple[Tried, ...], changes: tuple[Change, ...]) -> Reply[Any]:
        """Build a `Reply` from the content received so far, which may be incomplete."""
        draft, model = self._draft, self._route.model
        headers = self.response.headers if self.response else {}
        cost, usage = draft.cost, draft.usage
        if usage is None and not self._is_generation:
            usage = parse_header_usage(headers)
        if cost is None and usage is not None:
            cost = compute_response_cost(usage, model, self._route.provider.models)
        message = draft.to_message(self._route.origin)
        if self._stop_filter is not None:
            message = self._stop_filter.truncate_message(message)
        return Reply(
            message,
            self.finish or "error",
            usage or Usage(),
            None if self._is_interrupted else cost,
            model,
            changes + self.sent_request.changes + draft.changes,
            None,
            get_request_id(headers) or draft.response_id,
            FrozenDict(get_rate_limit_headers(headers)),
            self.first_token_s,
            tried_models,
            draft.response_id,
        )

    async def aclose(self) -> None:
        """Release the connection."""
        if self.response is not None:
            await self.response.aclose(finished=self.finish is not None and not self._is_interrupted)

    async def _read_error_body(self, response: HttpResponse) -> bytes:
        """Read the body within one timeout, so that a slow or truncated body cannot mask the error."""
        timeout_s = min(self._route.timeouts.chunk_s or _ERROR_BODY_TIMEOUT_S, _ERROR_BODY_TIMEOUT_S)
        deadline = min(self._get_monotonic_time() + timeout_s, self._deadline or inf)
        body = bytearray()
        while len(body) < MAX_ERROR_BYTES and (remaining_s := deadline - self._get_monotonic_time()) > 0:
            if not (chunk := (await response.read(remaining_s)).value_or(b"")):
                break
            body += chunk
        return body.take_bytes()

    def _clamp_to_deadline(self, timeout_s: float | None, now: float) -> float | None:
        if self._deadline is None:
            return timeout_s
        remaining_s = max(0.0, self._deadline - now)
        return remaining_s if timeout_s is None else min(timeout_s, remaining_s)

    def _clamp_read_timeout(self, timeout_s: float | None, now: float) -> float | None:
        if timeout_s is not None:
            timeout_s = max(0.0, min(timeout_s, timeout_s * KEEP_ALIVE_TIMEOUT_FACTOR - self._idle_s))
        return self._clamp_to_deadline(timeout_s, now)

    def _handle_end_of_body(self, response: HttpResponse, parser: ResponseParser) -> None:
        finish = self._draft.finish
        try:
            parser.parse_remainder()
        except ValueError as parse_error:
            self._draft.finish = finish  # A finish reason is valid only if its whole frame was parsed.
            self._record_outcome(response, parser, parse_error)
        else:
            self._record_outcome(response, parser, None)

    def _record_outcome(
        self, response: HttpResponse, parser: ResponseParser, parse_error: ValueError | None
    ) -> None:
        draft = self._draft
        if self.error is not None:
            return
        if draft.failure is not None:
            self.error = self._classify_error(response, draft.failure)
        elif draft.ended or draft.finish is not None:
            self.finish = draft.complete()
        elif not draft.is_empty or parser.is_stream:
            self.error = self._make_error("ended its response before the reply was complete.", True)
        else:
            body_prefix = " ".join(
                mask_secrets(parser.body_prefix.decode(errors="replace"), self.sent_request.secrets).split()
            )
            content_type = response.headers.get("content-type", "no content type")
            description = (
                f"sent a response that is not {self._codec.name} ({content_type}): {body_prefix!r:.200}."
            )
            self.error = self._make_error(
                f"{description} Check the provider's baseURL and protocol.", parse_error is not None
            )

    def _handle_transport_error(self, error: ModelportError) -> None:
        draft = self._draft
        if isinstance(error, APIError) and draft.finish is not None:
            self.finish = draft.complete()  # Only the usage or the end marker is missing.
        elif isinstance(error, Timeout):
            self.error = self._make_timeout_error(error)
        else:
            self.error = evolve(error, status=self.response.status) if self.response else error

    def _make_timeout_error(self, error: Timeout) -> ModelportError:
        timeouts = self._route.timeouts
        tolerance_s = 0.05  # A timer may expire up to this much before its deadline.
        if self._deadline is not None and self._get_monotonic_time() >= self._deadline - tolerance_s:
            description = (
                "did not finish within the total timeout. Increase timeout_s or the provider's timeout."
            )
            return self._make_error(description, False, Timeout)
        if self.response is None or timeouts.chunk_s is None:
            # The message of a connect timeout already specifies its option.
            hint = "" if "connectTimeout" in error.message else " Increase the option headerTimeout."
            return evolve(error, message=f"{self._route.model.ref}: {error}{hint}")
        keep_alive_limit_s = timeouts.chunk_s * KEEP_ALIVE_TIMEOUT_FACTOR
        is_stalled = self._idle_s >= keep_alive_limit_s - tolerance_s
        description = (
            f"sent only keep-alives for {keep_alive_limit_s:g} s"
            if is_stalled
            else f"sent no data for {timeouts.chunk_s:g} s"
        )
        return self._make_error(
            f"timed out: it {description}. Increase the option chunkTimeout.", not is_stalled, Timeout
        )

    def _make_error(
        self, description: str, is_retryable: bool, error_class: type[APIError] = APIError
    ) -> APIError:
        response = self.response
        return error_class(
            mask_secrets(f"{self._route.model.ref} {description}", self.sent_request.secrets),
            response.status if response else None,
            is_retryable,
            request_id=get_request_id(response.headers) if response else None,
        )

    def _classify_error(self, response: HttpResponse, body: bytes) -> ModelportError:
        now, sent_request = self._clock.time(), self.sent_request
        error = classify_error(
            response.status,
            response.headers,
            body,
            route=self._route,
            url=sent_request.url,
            now=now,
            secrets=sent_request.secrets,
        )
        return self._convert_error(error) if self._convert_error else error
