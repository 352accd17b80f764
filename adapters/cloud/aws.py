"""The AWS credential chain, through botocore."""

from collections.abc import Mapping
from typing import Any, Final

from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
from botocore.session import Session  # type: ignore[import-untyped]
from returns.result import Failure, Result, Success

from ...domain.errors import ModelportError
from ...effects.services import CredentialProvider, TemporaryCredential
from .sources import make_cloud_auth_error

# botocore returns keys that are valid for at least ten minutes, and refreshes them itself.
_CREDENTIAL_TTL_S: Final = 300.0
_SDK_ERRORS: Final = (BotoCoreError, ClientError, OSError, RuntimeError, ValueError, KeyError)
_SETTING_VARIABLES: Final = {
    "config_file": "AWS_CONFIG_FILE",
    "credentials_file": "AWS_SHARED_CREDENTIALS_FILE",
}


class _CredentialChain:
    """The AWS credential chain. It is resolved again after a rejection, as the files may have changed."""

    def __init__(self, profile: str | None, env: Mapping[str, str]) -> None:
        self._profile = profile or env.get("AWS_PROFILE", "").strip() or None
        self._settings = {
            name: env[variable] for name, variable in _SETTING_VARIABLES.items() if env.get(variable)
        }
        self._credentials: Any = None

    def create_session(self) -> Any:
        session = Session(profile=self._profile)
        for name, path in self._settings.items():
            session.set_config_variable(name, path)
        return session

    def refresh_credential(self, was_rejected: bool) -> Result[TemporaryCredential, ModelportError]:
        try:
            if was_rejected or self._credentials is None:
                self._credentials = self.create_session().get_credentials()
            if self._credentials is None:
                return Failure(make_cloud_auth_error("AWS", "its credential chain found no credentials."))
            frozen_credentials = self._credentials.get_frozen_credentials()
        except _SDK_ERRORS as error:
            return Failure(make_cloud_auth_error("AWS", error))
        return Success(
            TemporaryCredential(
                tuple(
                    filter(
                        None,
                        (
                            frozen_credentials.secret_key,
                            frozen_credentials.access_key,
                            frozen_credentials.token,
                        ),
                    )
                ),
                _CREDENTIAL_TTL_S,
            )
        )


def load_aws_credentials(
    profile: str | None, env: Mapping[str, str]
) -> Result[CredentialProvider, ModelportError]:
    """Return a credential provider for `profile`, with its region."""
    chain = _CredentialChain(profile, env)
    try:
        return Success(
            CredentialProvider(chain.refresh_credential, chain.create_session().get_config_variable("region"))
        )
    except _SDK_ERRORS as error:
        return Failure(make_cloud_auth_error("AWS", error))
