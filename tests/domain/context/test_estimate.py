# ruff: noqa: E501, RUF001
import io
import struct
import wave
import zlib

import attrs
import pytest

import modelport as mp
from modelport.domain.context.media import count_image_pixels, count_pdf_pages
from tests.support.token_limits import make_model

GPT_MODEL, CLAUDE_MODEL = make_model("gpt-5"), make_model("claude-sonnet-4-5")
# A text, and tiktoken's token count for 20 repetitions of it under o200k_base and under cl100k_base.
TOKEN_COUNT_SAMPLES = [
    (
        "The committee met on Tuesday to review the budget, and agreed to postpone the vote until the auditors had reported.",
        421,
        441,
    ),
    (
        "Der Ausschuss trat am Dienstag zusammen, um den Haushalt zu prüfen, und vertagte die Abstimmung.",
        420,
        600,
    ),
    ("Комитет собрался во вторник, чтобы рассмотреть бюджет, и отложил голосование.", 420, 740),
    ("委员会周二开会审查预算，并同意将表决推迟到审计人员提交报告之后。", 480, 660),
    ("委員会は火曜日に予算を審議し、採決を延期することで合意した。", 500, 740),
    ("समिति ने मंगलवार को बजट की समीक्षा की और मतदान स्थगित कर दिया।", 360, 1220),
    ("اجتمعت اللجنة يوم الثلاثاء لمراجعة الميزانية واتفقت على تأجيل التصويت.", 400, 980),
    ("def total(rows):\n    return sum(row.price * row.count for row in rows if row.active)\n", 400, 400),
    ('{"id":48213,"tags":["red","sale"],"price":19.99,"stock":{"berlin":4,"oslo":0}}', 620, 600),
    ("9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08", 841, 841),
    ("🎉🚀👍🏽🧑\u200d💻🇳🇴", 340, 500),
]


def make_png_header(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)


def estimate_file_tokens(file_data, media_type, model=CLAUDE_MODEL):
    return mp.estimate_tokens([mp.user(mp.File(file_data, media_type))], model) - mp.estimate_tokens(
        [mp.user()], model
    )


@pytest.mark.parametrize(("text", "o200k_token_count", "cl100k_token_count"), TOKEN_COUNT_SAMPLES)
def test_estimate_approximates_tokenizer_for_each_writing_system(text, o200k_token_count, cl100k_token_count):
    assert 0.9 <= mp.estimate_tokens(text * 20, GPT_MODEL) / o200k_token_count <= 2.5
    assert 0.9 <= mp.estimate_tokens(text * 20, make_model("gpt-4")) / cl100k_token_count <= 2


def test_lone_surrogate_is_counted():
    assert mp.estimate_tokens("a\ud83d" * 100) > 200


def test_newer_claude_models_have_higher_estimate():
    text = TOKEN_COUNT_SAMPLES[0][0] * 100
    assert mp.estimate_tokens(text, make_model("claude-opus-4-7")) > 1.3 * mp.estimate_tokens(
        text, CLAUDE_MODEL
    )


def test_system_prompt_tools_and_output_schema_are_counted():
    def get_weather(city: str) -> str:
        """Return the forecast for `city`."""

    base_request = mp.Request("Hi")
    base_tokens = mp.estimate_tokens(base_request, CLAUDE_MODEL)
    long_text = "word " * 1000
    for extra_fields in [
        {"system": long_text},
        {"agent": mp.Agent(prompt=long_text)},
        {"tools": [mp.Tool("t", long_text, {"type": "object"})]},
        {"output": {"type": "string", "description": long_text}},
    ]:
        assert (
            mp.estimate_tokens(attrs.evolve(base_request, **extra_fields), CLAUDE_MODEL) > base_tokens + 1000
        )
    function_request, tool_request = (
        mp.Request("Hi", tools=[tool]) for tool in (get_weather, mp.tool(get_weather))
    )
    assert mp.estimate_tokens(function_request) == mp.estimate_tokens(tool_request) > base_tokens + 500


@pytest.mark.parametrize(
    "part",
    [
        mp.ToolCall("c", "write", {"text": "word " * 1000}),
        mp.Reasoning("word " * 1000),
        mp.Reasoning("", {"encrypted_content": "A" * 5000}),
        mp.Native({"text": "word " * 1000}),
        mp.File(b"word " * 1000, "text/plain"),
    ],
)
def test_all_part_types_are_counted(part):
    assert 1000 < mp.estimate_tokens([mp.assistant(part)], CLAUDE_MODEL) < 1700


@pytest.mark.parametrize(
    "image_header",
    [
        make_png_header(1000, 750),
        b"GIF89a" + struct.pack("<HH", 1000, 750),
        b"\xff\xd8\xff\xe1\0\x06\xff\xc0\0\0\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", 750, 1000),
        b"RIFF\0\0\0\0WEBPVP8 " + bytes(7) + b"\x9d\x01\x2a" + struct.pack("<HH", 1000, 750),
        b"RIFF\0\0\0\0WEBPVP8L\0\0\0\0\x2f" + struct.pack("<I", 999 | 749 << 14),
        b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (999).to_bytes(3, "little") + (749).to_bytes(3, "little"),
    ],
)
def test_image_estimate_depends_on_pixels_not_bytes(image_header):
    assert count_image_pixels(image_header) == 750_000
    assert estimate_file_tokens(image_header + bytes(2_000_000), "image/png") == 1100


@pytest.mark.parametrize(
    "file_data", [make_png_header(8000, 8000), b"\xff\xd8\xff", b"unknown", "https://files.test/a.png"]
)
def test_oversized_or_unreadable_image_uses_max_estimate(file_data):
    assert estimate_file_tokens(file_data, "image/png") == 1700


def make_object_stream(content):
    return b"<</Type/ObjStm/Filter/FlateDecode>>stream\n" + zlib.compress(content) + b"\nendstream"


def test_pdf_estimate_depends_on_page_count():
    pdf_bytes = b"%PDF-1.7 <</Type /Pages>> <</Type /Page >>" + make_object_stream(
        b"<</Type/Page/Parent 1 0 R>>" * 4
    )
    assert estimate_file_tokens(pdf_bytes, "application/pdf") == 5 * 3000
    assert estimate_file_tokens(bytes(60_000), "application/pdf") == 2 * 3000


def test_pdf_decompression_is_bounded():
    assert count_pdf_pages(make_object_stream(bytes(40 << 20)) + make_object_stream(b"/Type/Page ")) is None


def test_wav_estimate_depends_on_duration():
    wav_buffer = io.BytesIO()
    with wave.open(wav_buffer, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(10 * 32000))
    assert estimate_file_tokens(wav_buffer.getvalue(), "audio/wav") == pytest.approx(320, abs=1)


def test_dict_history_error_suggests_from_openai():
    with pytest.raises(mp.InvalidRequest, match="from_openai"):
        mp.estimate_tokens([{"role": "user", "content": "Hi"}])


def test_model_name_string_is_rejected_with_hint():
    with pytest.raises(mp.InvalidRequest, match=r"llm\.model"):
        mp.estimate_tokens("Hi", "openai/gpt-5")
