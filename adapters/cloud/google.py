"""Google's Application Default Credentials, through google-auth."""

import json
import warnings
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Final

import google.auth
import httpx
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport import Request, Response
from returns.result import Failure, Result, Success

from ...domain.errors import ModelportError
from ...effects.services import CredentialProvider, TemporaryCredential
from .sources import make_cloud_auth_error

_OAUTH_SCOPES: Final = ["https://www.googleapis.com/auth/cloud-platform"]
_REQUEST_TIMEOUT_S: Final = 30.0
_SDK_ERRORS: Final = (GoogleAuthError, OSError, ValueError)


class _HttpxResponse(Response):
    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    @property
    def status(self) -> int:
        return self._response.status_code

    @property
    def headers(self) -> httpx.Headers:
        return self._response.headers

    @property
    def data(self) -> bytes:
        return self._response.content


class _HttpxRequest(Request):
    """An httpx transport for google-auth, so that the `google` extra does not depend on `requests`."""

    def __call__(
        self,
        url: str,
        method: str = "GET",
        body: Any = None,
        headers: Any = None,
        timeout: Any = None,
        **_options: Any,
    ) -> Response:
        try:
            return _HttpxResponse(
                httpx.request(
                    method, url, content=body, headers=headers, timeout=timeout or _REQUEST_TIMEOUT_S
                )
            )
        except httpx.HTTPError as error:
            raise TransportError(f"{type(error).__name__}: {error}") from None  # type: ignore[no-untyped-call]


def load_google_credentials(key_file: str | None) -> Result[CredentialProvider, ModelportError]:
    """Return a credential provider for `key_file`, or for the Application Default Credentials."""
    try:
        credentials, project = (
            _load_key_file(key_file) if key_file else google.auth.default(_OAUTH_SCOPES, _HttpxRequest())
        )
    except _SDK_ERRORS as error:
        return Failure(make_cloud_auth_error("Google Cloud", error))
    quota_project = credentials.quota_project_id
    headers = {"x-goog-user-project": quota_project} if quota_project else {}
    return Success(
        CredentialProvider(
            partial(_refresh_credential, credentials), project=project or quota_project, headers=headers
        )
    )


def _load_key_file(key_file: str) -> tuple[Any, Any]:
    if key_file.startswith("{"):
        raise ValueError("GOOGLE_APPLICATION_CREDENTIALS and `keyFile` must be a file path, got JSON.")
    key_document = json.loads(Path(key_file).expanduser().read_bytes())
    with warnings.catch_warnings():
        # The warning is about untrusted files. `google.auth.default` would read this same file.
        warnings.simplefilter("ignore", DeprecationWarning)
        credentials_and_project: tuple[Any, Any] = google.auth.load_credentials_from_dict(
            key_document, _OAUTH_SCOPES, request=_HttpxRequest()
        )  # type: ignore[no-untyped-call]
    return credentials_and_project


def _refresh_credential(credentials: Any, _was_rejected: bool) -> Result[TemporaryCredential, ModelportError]:
    try:
        credentials.refresh(_HttpxRequest())
    except _SDK_ERRORS as error:
        return Failure(make_cloud_auth_error("Google Cloud", error))
    expiry = credentials.expiry
    remaining_s = (expiry.replace(tzinfo=UTC) - datetime.now(UTC)).total_seconds() if expiry else 3600.0
    return Success(TemporaryCredential((credentials.token,), remaining_s))
