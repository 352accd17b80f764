"""Microsoft Entra ID tokens, through azure-identity."""

import time

from azure.core.exceptions import AzureError
from azure.identity import DefaultAzureCredential
from returns.result import Failure, Result, Success

from ...domain.errors import ModelportError
from ...effects.services import CredentialProvider, TemporaryCredential
from .sources import make_cloud_auth_error


def load_azure_credentials(scope: str) -> Result[CredentialProvider, ModelportError]:
    """Return a credential provider of tokens for `scope`."""

    def refresh_credential(_was_rejected: bool) -> Result[TemporaryCredential, ModelportError]:
        # A new chain per refresh keeps no connection open, and cannot return a cached token.
        try:
            with DefaultAzureCredential() as chain:
                token = chain.get_token(scope)
        except (AzureError, ValueError, OSError) as error:
            return Failure(make_cloud_auth_error("Microsoft Entra", error))
        return Success(TemporaryCredential((token.token,), token.expires_on - time.time()))

    return Success(CredentialProvider(refresh_credential))
