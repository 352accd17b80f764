import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.batches import get_prompt
from tests.support.server import SSE_HEADERS, Server, respond_with_body
from tests.support.turns import encode_turn

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "dask_batch.py"


def respond_with_label(exchange):
    review = get_prompt(exchange)
    if "kettle" in review:
        return respond_with_body({"error": {"message": "Not a review."}}, 400)(exchange)
    label = {"sentiment": "negative" if "broke" in review else "positive"}
    return respond_with_body(encode_turn(text=json.dumps(label)), headers=SSE_HEADERS)(exchange)


def test_example_runs_batch_on_dask_cluster(tmp_path):
    with Server(respond_with_label) as server:
        options = {"baseURL": server.url, "apiKey": "test-key"}
        provider = {
            "protocol": "openai-chat",
            "options": options,
            "models": {"m": {"structured_output": True}},
        }
        config_path = tmp_path / "config.json"
        config_path.write_text(json.dumps({"provider": {"mine": provider}}))
        env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        env |= {
            "HOME": str(tmp_path),
            "MODELPORT_CONFIG": str(config_path),
            "MODELPORT_DISABLE_MODELS_FETCH": "1",
        }
        process = subprocess.run(
            [sys.executable, EXAMPLE_PATH, "mine/m"], env=env, cwd=tmp_path, capture_output=True, text=True
        )
    lines = process.stdout.splitlines()
    assert (process.returncode, len(lines), len(server.requests)) == (1, 6, 6), process.stderr
    assert lines[0] == "Arrived early and works well. -> Label(sentiment='positive')"
    assert lines[1].endswith("Label(sentiment='negative')")
    assert "Not a review." in lines[2]
