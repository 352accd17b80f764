"""The correction of one call's rejected defaults."""

from functools import reduce
from typing import Any

from ..domain.corrections import MAX_CORRECTIONS, Correction, apply_correction
from ..domain.errors import ModelportError
from ..domain.failures.rejections import SentRequest, list_corrections
from ..domain.jsontext import decode_json
from ..domain.request import Request
from .prepare import PreparedCall, prepare_call
from .session import Session


class RequestCorrector:
    """A corrector that re-encodes one call to one model, at most `MAX_CORRECTIONS` times."""

    def __init__(self, session: Session, request: Request[Any]) -> None:
        self._session = session
        self._request = request
        self._resend_count = 0
        self._corrections: list[Correction] = []

    async def correct_request(
        self, prepared_call: PreparedCall, error: ModelportError
    ) -> PreparedCall | None:
        """Return a request that differs from `prepared_call` in a default that `error` rejects, or `None`."""
        for corrections in list_corrections(error, _build_sent_request(prepared_call)):
            corrected_model = reduce(apply_correction, corrections, prepared_call.corrected_model)
            prepare_result = await prepare_call(
                self._session,
                self._request,
                corrected_model=corrected_model,
                needs_stream=prepared_call.is_streaming,
            )
            corrected_call = prepare_result.value_or(prepared_call)
            old_request, new_request = prepared_call.http_request, corrected_call.http_request
            # Omitting a default that the caller overrides changes only the order of the body's keys.
            is_same_body = decode_json(old_request.body) == decode_json(new_request.body)
            if is_same_body and (old_request.url, old_request.headers) == (
                new_request.url,
                new_request.headers,
            ):
                continue
            if self._resend_count == MAX_CORRECTIONS:
                self.save_corrections(prepared_call)  # The next call starts with these corrections.
                return None
            self._resend_count += 1
            self._corrections += corrections
            self._session.services.log.info(
                "attempt.correct",
                model=str(prepared_call.resolved_model.route.model.ref),
                defaults=",".join(".".join(correction.path) or correction.kind for correction in corrections),
            )
            return corrected_call
        return None

    def save_corrections(self, prepared_call: PreparedCall) -> None:
        """Apply this call's persistent corrections to the client's later calls to the model."""
        for correction in self._corrections:
            if correction.is_persistent:
                self._session.save_correction(prepared_call.resolved_model, correction)


def _build_sent_request(prepared_call: PreparedCall) -> SentRequest:
    toolset = prepared_call.toolset
    return SentRequest(
        prepared_call.corrected_model,
        prepared_call.settings,
        prepared_call.is_streaming,
        output_method="tool" if toolset.output_tool else None if toolset.output_schema is None else "native",
        has_tools=any(tool.name != toolset.output_tool for tool in toolset.tools),
        is_output_forced=toolset.is_soft_choice,
    )
