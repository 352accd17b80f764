"""Process-wide test setup, shared by tests/ and property_tests/."""

import os
import signal

# Disable requests to cloud metadata services and catalog downloads.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    MODELPORT_DISABLE_MODELS_FETCH="1",
)
# Disable the tracing and telemetry of each framework.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)

# A background job ignores SIGINT, and subprocesses inherit that. Restore it for the tests that send SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
