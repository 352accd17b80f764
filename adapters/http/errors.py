"""Error constructors shared by all HTTP backends."""

import os

from ...domain.errors import APIError, Timeout
from ...domain.http import OUT_OF_DESCRIPTORS_MESSAGE, is_descriptor_error
from .url import ParsedUrl

# A failed connection has released its descriptors before the probe runs, so the probe opens more than that.
_PROBE_DESCRIPTOR_COUNT = 8


def make_connect_error(target_url: ParsedUrl, cause: str, *, retryable: bool = True) -> APIError:
    """Return the error for a request that received no response."""
    return APIError(f"The connection to {target_url.name} failed: {cause.rstrip('.')}.", retryable=retryable)


def make_read_error(target_url: ParsedUrl, cause: str) -> APIError:
    """Return the retryable error for a response body that ended prematurely."""
    prefix = f"The connection to {target_url.name} was interrupted before the response was complete"
    return APIError(f"{prefix}: {cause.rstrip('.')}.", retryable=True)


def make_certificate_error(target_url: ParsedUrl, cause: str) -> APIError:
    """Return the permanent error for a certificate that failed verification."""
    hint = "To trust a private certificate authority, set SSL_CERT_FILE to its PEM file"
    return make_connect_error(
        target_url, f"TLS certificate verification failed ({cause}). {hint}", retryable=False
    )


def is_out_of_descriptors() -> bool:
    """Return whether too few file descriptors are free to open a connection.

    OpenSSL and the resolver report a file that they cannot open as an invalid certificate or an unknown host.
    """
    descriptors: list[int] = []
    try:
        while len(descriptors) < _PROBE_DESCRIPTOR_COUNT:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return is_descriptor_error(error)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return False


def make_descriptor_error(target_url: ParsedUrl) -> APIError:
    """Return the retryable error for a connection to `target_url` that had no free file descriptor."""
    return make_connect_error(target_url, OUT_OF_DESCRIPTORS_MESSAGE)


def make_connect_timeout_error(
    target_url: ParsedUrl, timeout_s: float | None, proxy_suffix: str = ""
) -> Timeout:
    """Return the error for a connection that exceeded `timeout_s`. `proxy_suffix` names the proxy, if any."""
    message = f"Timed out{_format_timeout_suffix(timeout_s)} connecting to {target_url.name}{proxy_suffix}."
    return Timeout(f"{message} Check the network, or increase the option connectTimeout.", retryable=True)


def make_header_timeout_error(target_url: ParsedUrl, timeout_s: float | None) -> Timeout:
    """Return the error for response headers that did not arrive within `timeout_s`."""
    return Timeout(
        f"Timed out{_format_timeout_suffix(timeout_s)} waiting for a response from {target_url.name}.",
        retryable=True,
    )


def make_read_timeout_error(target_url: ParsedUrl, timeout_s: float | None) -> Timeout:
    """Return the error for body data that did not arrive within `timeout_s`."""
    return Timeout(
        f"Timed out{_format_timeout_suffix(timeout_s)} waiting for more data from {target_url.name}.",
        retryable=True,
    )


def _format_timeout_suffix(timeout_s: float | None) -> str:
    return "" if timeout_s is None else f" after {max(timeout_s, 0):.3g} s"
