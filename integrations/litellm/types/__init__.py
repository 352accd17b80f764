"""The package from which programs import LiteLLM's response types, as `types.utils`."""

from . import utils as utils
