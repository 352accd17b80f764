"""`Compaction` validates its fields on construction, not at the first summary of a long run."""

import pytest

import modelport as mp


@pytest.mark.parametrize(
    ("fields", "expected_pattern"),
    [
        ({"model": mp.ModelRef("openai", "gpt-5")}, "`Compaction.model` must be .* got ModelRef"),
        ({"prompt": None}, "`Compaction.prompt` must be a str, got NoneType"),
        ({"max_input_tokens": 0}, "`Compaction.max_input_tokens` must be an integer > 0, got 0"),
        ({"target": 0.9}, "got target=0.9 and threshold=0.85"),
    ],
)
def test_invalid_field_is_rejected_on_construction(fields, expected_pattern):
    with pytest.raises(mp.InvalidRequest, match=expected_pattern):
        mp.Compaction(**fields)
