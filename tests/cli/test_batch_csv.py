"""`modelport batch` with the CSV export formats of spreadsheets."""

import pytest

from tests.cli.commands import echo_prompt, invoke_cli, make_environment, run_process
from tests.support.batches import get_prompt
from tests.support.server import Server

CSV_TEXT = 'id,prompt\n007,"Café, ""au"" lait;\nC:\\new"\n2,Tea\n'
EXPECTED_ROWS = [("007", 'Re: Café, "au" lait;\nC:\\new'), ("2", "Re: Tea")]
SEMICOLON_CSV_TEXT = CSV_TEXT.replace("id,", "id;").replace("7,", "7;").replace("2,", "2;")


@pytest.fixture
def server():
    with Server(echo_prompt) as server:
        yield server


@pytest.fixture
def run_csv_batch(tmp_path, server):
    def run_batch(content, *arguments):
        (tmp_path / "in.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
        return invoke_cli(server, "batch", tmp_path / "in.CSV", "-j1", *arguments)

    return run_batch


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT,
        CSV_TEXT.encode("utf-8-sig"),
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        CSV_TEXT.replace("id,", "id\t").replace("7,", "7\t").replace("2,", "2\t").encode("utf-16"),
        SEMICOLON_CSV_TEXT,
        f"sep=;\n{SEMICOLON_CSV_TEXT}",
        CSV_TEXT.replace("id,prompt", " ID , Prompt ").replace("7,", "7, "),
        f"Questions for March,\n,\n\n{CSV_TEXT},\n\n",
        f"Prompt,\n{CSV_TEXT}",
        f"```csv\n{CSV_TEXT}```\n",
        CSV_TEXT.replace("2,Tea", "id,prompt\n2,Tea,,"),
    ],
)
def test_export_formats_produce_same_rows(run_csv_batch, content):
    result = run_csv_batch(content)
    assert (result.status, [(row["id"], row["text"]) for row in result.rows]) == (0, EXPECTED_ROWS)


def test_single_column_preserves_delimiters_and_large_cells(run_csv_batch, server):
    assert run_csv_batch(f'prompt\na, b; c\n"# d, e"\n{"x" * 200_000}').status == 0
    assert list(map(get_prompt, server.requests)) == ["a, b; c", "# d, e", "x" * 200_000]


def test_cells_set_request_fields(run_csv_batch, server):
    result = run_csv_batch(
        'Prompt;Temperature;Max Tokens;Options;Topic\n"a\nb";0,5;20;"{""user"":""u""}";x\nc;;;;\n'
    )
    first_body, second_body = (request.json for request in server.requests)
    assert (first_body["temperature"], first_body["max_tokens"], first_body["user"]) == (0.5, 20, "u")
    assert "user" not in second_body
    assert [(row["line"], row.get("extra")) for row in result.rows] == [(2, {"Topic": "x"}), (4, None)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("id,question\n1,a\n", 'no header with a "prompt"'),
        ("text,type\na,prompt\nb,reply\n", "either can be the header"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ("id,prompt\n1,a\n2,b, c\n", "has 3 cells"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "Line 3 of"),
        ("prompt\nCafé".encode("cp1252"), "not UTF-8"),
        ("prompt,max_tokens\na,1.000\n", "ambiguous"),
    ],
)
def test_ambiguous_input_is_rejected_before_any_call(run_csv_batch, server, content, expected_message):
    result = run_csv_batch(content)
    assert (result.status != 0, server.requests) == (True, [])
    assert expected_message in result.stderr


@pytest.mark.parametrize("cell", ["1,200", "1.200", "1\u202f200", "1200.0", "\uff11\uff12\uff10\uff10"])
def test_formatted_token_count_is_parsed(run_csv_batch, server, cell):
    assert run_csv_batch(f"prompt;max_tokens\na;{cell}\n").status == 0
    assert server.requests[0].json["max_tokens"] == 1200


def test_resume_ignores_export_format(run_csv_batch, server, tmp_path):
    for content in (
        CSV_TEXT,
        f"Title\n{SEMICOLON_CSV_TEXT}".replace("prompt", "Prompt").replace("\n", "\r\n"),
    ):
        assert run_csv_batch(content, "-o", tmp_path / "out.jsonl").status == 0
    assert len(server.requests) == 2


def test_piped_csv_requires_format_option(server, tmp_path):
    env = make_environment(tmp_path, server)
    assert "--format csv" in run_process(env, "batch", "-", stdin=CSV_TEXT.encode()).stderr
    result = run_process(env, "batch", "-", "--format", "csv", stdin=CSV_TEXT.encode())
    assert [(row["id"], row["text"]) for row in result.rows] == EXPECTED_ROWS
