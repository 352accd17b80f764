"""The version and user agent. `--help` imports this module, so it has no dependencies."""

from typing import Final

PACKAGE_VERSION: Final = "0.1.0"
USER_AGENT: Final = f"modelport/{PACKAGE_VERSION}"
