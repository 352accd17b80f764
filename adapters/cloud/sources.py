"""Cloud credentials through each cloud's own library, which is imported on first use."""

from collections.abc import Mapping
from typing import Final

from msgspec import Struct
from returns.result import Failure, Result

from ...domain.errors import AuthError, InitError, ModelportError
from ...domain.http import mask_secrets
from ...domain.jsonvalue import RedactedStruct
lazy from ...domain.extras import format_install_command
lazy from ...effects.services import CredentialProvider


def _make_missing_extra_error(extra_name: str, purpose: str) -> InitError:
    return InitError(f"{purpose} needs the `{extra_name}` extra. Run: {format_install_command(extra_name)}")


class SdkCloudCredentialSource(RedactedStruct, frozen=True):
    """A credential source over botocore, google-auth and azure-identity, which also read `os.environ`."""

    env: Mapping[str, str]

    def aws(self, profile: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return a provider for the AWS credential chain of `profile`."""
        try:
            from .aws import load_aws_credentials
        except ImportError:
            return Failure(_make_missing_extra_error("aws", "The AWS credential chain"))
        return load_aws_credentials(profile, self.env)

    def google(self, key_file: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return a provider for `key_file`, or for Google's Application Default Credentials."""
        try:
            from .google import load_google_credentials
        except ImportError:
            return Failure(_make_missing_extra_error("google", "A Google Cloud login"))
        return load_google_credentials(key_file)

    def azure(self, scope: str) -> Result[CredentialProvider, ModelportError]:
        """Return a provider of tokens for `scope`, from Microsoft Entra ID's default chain."""
        try:
            from .azure import load_azure_credentials
        except ImportError:
            return Failure(_make_missing_extra_error("azure", "A Microsoft Entra login"))
        return load_azure_credentials(scope)


_NO_CLOUD_MESSAGE = "This layer looks up no cloud credentials."


class NoCloudCredentialSource(Struct, frozen=True):
    """A cloud credential source that performs no lookup and always fails."""

    def aws(self, profile: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return `Failure(AuthError)`."""
        return Failure(AuthError(_NO_CLOUD_MESSAGE))

    def google(self, key_file: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return `Failure(AuthError)`."""
        return Failure(AuthError(_NO_CLOUD_MESSAGE))

    def azure(self, scope: str) -> Result[CredentialProvider, ModelportError]:
        """Return `Failure(AuthError)`."""
        return Failure(AuthError(_NO_CLOUD_MESSAGE))


_MAX_REASON_CHARS: Final = 600


def make_cloud_auth_error(cloud_name: str, reason: Exception | str) -> AuthError:
    """Return an `AuthError` with the first argument of `reason`; the others may contain a response body."""
    has_extra_args = (
        isinstance(reason, Exception) and len(reason.args) > 1 and not isinstance(reason, OSError)
    )
    reason_text = str(reason.args[0] if has_extra_args and isinstance(reason, Exception) else reason)
    return AuthError(
        f"The {cloud_name} login failed: {mask_secrets(' '.join(reason_text.split()))[:_MAX_REASON_CHARS]}"
    )
