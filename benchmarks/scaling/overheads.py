"""Two overheads, each measured against a baseline: resolving a model, and using a stored login."""

import json
import os
import tempfile
import tracemalloc
from pathlib import Path
from statistics import median
from time import time

import modelport as mp

from ..constants import build_modelport_config, build_script_url
from ..measurement import measure_cpu_s, read_job, report_measurement, restrict_to_loopback
from .cases import build_catalog_json

_WIRE_PROTOCOL = "anthropic-messages"
_ACCESS_TOKEN = "stored-token-0123456789"
_OAUTH_URL_FIELDS = ("tokenURL", "authorizationURL")
_REQUEST_COUNT = 20


def _resolve_model():
    with mp.LLM() as llm:
        mp.unwrap(llm.model("anthropic/claude-sonnet-4-5"))


def _measure_model_resolution(round_count):
    _resolve_model()
    resolve_s = median(measure_cpu_s(_resolve_model) for _ in range(round_count))
    tracemalloc.start()
    _resolve_model()
    resolve_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    catalog_json = json.dumps(build_catalog_json())
    parse_s = median(measure_cpu_s(lambda: json.loads(catalog_json)) for _ in range(3))
    report_measurement(resolve_s=resolve_s, resolve_mb=resolve_mb, parse_s=parse_s)


def _measure_login_overhead(server_url, round_count):
    """Alternate the same small request with an API key and with an OAuth login that is valid for a day."""
    config = build_modelport_config(
        _WIRE_PROTOCOL, build_script_url(server_url, _WIRE_PROTOCOL, "text", delta_count=10)
    )
    config["provider"]["anthropic"]["oauth"] = {
        "clientId": "benchmark",
        **dict.fromkeys(_OAUTH_URL_FIELDS, f"{server_url}/unused"),
    }
    api_key_llm = mp.LLM(mp.layers.live(config))
    with tempfile.TemporaryDirectory() as data_directory:
        auth_entry = {
            "type": "oauth",
            "access": _ACCESS_TOKEN,
            "refresh": "unused",
            "expires": (time() + 86400) * 1000,
        }
        Path(data_directory, "modelport").mkdir()
        Path(data_directory, "modelport", "auth.json").write_text(json.dumps({"anthropic": auth_entry}))
        os.environ["XDG_DATA_HOME"] = data_directory
        del os.environ["ANTHROPIC_API_KEY"]
        oauth_llm = mp.LLM(mp.layers.live(config))
        if _ACCESS_TOKEN not in " ".join(mp.unwrap(oauth_llm.prepare("Hello")).headers.values()):
            raise ValueError("The request headers do not contain the access token of the stored login.")

        def measure_requests(llm):
            return measure_cpu_s(lambda: [mp.unwrap(llm.generate("Hello")) for _ in range(_REQUEST_COUNT)])

        report_measurement(
            login_ratio=median(
                measure_requests(oauth_llm) / measure_requests(api_key_llm) for _ in range(round_count)
            )
        )


def main(server_url, repeat_count):
    restrict_to_loopback()
    for name in [name for name in os.environ if name.endswith("_KEY") and name != "ANTHROPIC_API_KEY"]:
        del os.environ[name]
    _measure_model_resolution(3 * repeat_count)
    _measure_login_overhead(server_url, 20 * repeat_count)


if __name__ == "__main__":
    main(**read_job())
