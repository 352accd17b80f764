import io
import json
import os
import pty
import subprocess
import sys

import pytest
from attrs import evolve

import modelport as mp
from modelport.cli.main import main
from modelport.testing import FakeClock
from tests.support.oauth import get_store_entries, make_auth_store


@pytest.fixture
def auth_cli(auth_store, tmp_path, monkeypatch, capsys):
    def run_auth_command(*arguments, stdin=b"", env=None, layer=None):
        layer = layer or evolve(
            mp.layers.isolated(env={"HOME": str(tmp_path), **(env or {})}), auth=auth_store
        )
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exception_info:
            main(["auth", *arguments], layer)
        output = "".join(capsys.readouterr())
        assert "SECRET" not in output and "\x1b" not in output
        return exception_info.value.code, output

    return run_auth_command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_key_is_stored_listed_and_removed(auth_cli, auth_store, encoding):
    assert auth_cli("login", "openai", stdin="SECRET-1\r\n".encode(encoding)) == (0, "Logged in to openai.\n")
    assert get_store_entries(auth_store) == {"openai": {"type": "api", "key": "SECRET-1"}}
    assert auth_cli("list") == (0, "openai  API key\n")
    assert auth_cli("logout", "openai") == (0, "Logged out of openai.\n")
    assert auth_cli("logout", "openai")[0] == 1
    assert "No stored logins" in auth_cli("list")[1]


@pytest.mark.parametrize(
    "extra_arguments", [["SECRET-1"], ["--key", "SECRET-1"], ["--key=SECRET-1"], ["-i", "SECRET-1"]]
)
def test_key_argument_is_rejected_without_echo(auth_cli, auth_store, extra_arguments):
    assert auth_cli("login", "openai", *extra_arguments, stdin=b"k")[0] == 2
    assert get_store_entries(auth_store) == {}


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected_message"),
    [
        (["openai"], b"", "contains no key"),
        (["openai"], b"SECRET\nSECRET", "line break"),
        (["opnai"], b"SECRET", "openai"),
        (["gitlab", "-m", "9"], b"", "1. Browser; 2. Personal access token"),
        (["github-copilot", "-m", "oauth"], b"", "clientId is missing"),
    ],
)
def test_invalid_input_prints_error(auth_cli, auth_store, arguments, stdin, expected_message):
    exit_code, output = auth_cli("login", *arguments, stdin=stdin)
    assert exit_code != 0 and expected_message in output and get_store_entries(auth_store) == {}


def test_login_warns_when_env_var_overrides_stored_key(auth_cli):
    _, output = auth_cli("login", "openai", stdin=b"SECRET-1", env={"OPENAI_API_KEY": "SECRET-2"})
    assert "not used while OPENAI_API_KEY is set" in output


def test_device_login_prints_url_and_code(auth_cli, issuer, auth_store):
    def approve_device_codes():
        issuer.user_decisions.update(
            {device["user_code"]: ("user", True) for device in issuer.device_credentials.values()}
        )

    layer = issuer.make_layer(auth_store, FakeClock())
    layer.clock.after(1, approve_device_codes)
    exit_code, output = auth_cli("login", "corp", "--method", "device code", layer=layer)
    assert (
        exit_code == 0
        and "https://corp.example/device" in output
        and next(iter(issuer.user_decisions)) in output
    )
    assert auth_cli("list", layer=layer) == (0, "corp  OAuth, refreshed as needed\n")


def test_import_copies_only_api_keys_and_preserves_source_file(auth_cli, auth_store, tmp_path):
    def make_key_entry(index):
        return {"type": "api", "key": f"SECRET-{index}"}

    oauth_entry = {"type": "oauth", "refresh": "SECRET-r", "access": "SECRET-a", "expires": 0}
    opencode_path = tmp_path / ".local/share/opencode/auth.json"
    assert "no logins in" in auth_cli("import")[1]
    opencode_path.parent.mkdir()
    original_text = json.dumps(
        {
            "groq": make_key_entry(1),
            "openai": make_key_entry(2),
            "gitlab": make_key_entry(3),
            "xai": oauth_entry,
            "odd\x1b[2J": 5,
        }
    )
    opencode_path.write_text(original_text)
    make_auth_store(tmp_path, openai=make_key_entry(0))
    _, output = auth_cli("import", env={"GITLAB_INSTANCE_URL": "acme.example"})
    assert "groq: imported" in output and "openai: skipped" in output and "auth login xai" in output
    gitlab_entry = make_key_entry(3) | {"metadata": {"instanceUrl": "https://acme.example"}}
    assert get_store_entries(auth_store) == {
        "groq": make_key_entry(1),
        "openai": make_key_entry(0),
        "gitlab": gitlab_entry,
    }
    auth_cli("import", "--replace")
    assert get_store_entries(auth_store)["openai"] == make_key_entry(2)
    assert (opencode_path.read_text(), list(opencode_path.parent.iterdir())) == (
        original_text,
        [opencode_path],
    )


def test_corrupt_store_is_reported(auth_cli, auth_store):
    auth_store.path.write_text('{"a": "SECRET')
    for arguments in (["list"], ["logout", "a"], ["login", "openai"]):
        exit_code, output = auth_cli(*arguments, stdin=b"SECRET-1")
        assert exit_code != 0 and "cannot be read" in output


def test_terminal_login_prompts_without_echoing_key(auth_store, tmp_path):
    program = "from modelport.cli.main import main; main()"
    master_fd, slave_fd = pty.openpty()
    env = {"HOME": str(tmp_path), "MODELPORT_DISABLE_MODELS_FETCH": "1"}
    standard_streams = {"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd}
    command, terminal_output = [sys.executable, "-c", program, "auth", "login", "gitlab"], b""
    with subprocess.Popen(command, env=env, start_new_session=True, **standard_streams) as process:
        os.close(slave_fd)
        for expected_prompt, input_text in [
            (b"[1]: ", b"2\n"),
            (b"example.com: ", b"http://acme.example\n"),
            (b"URL.\r\nYour", b"acme.example\n"),
            (b"token: ", b"SECRET-1\n"),
            (b"Logged in", b""),
        ]:
            while expected_prompt not in terminal_output:
                terminal_output += os.read(master_fd, 4096)
            os.write(master_fd, input_text)
    os.close(master_fd)
    assert process.returncode == 0 and b"SECRET" not in terminal_output
    metadata = {"instanceUrl": "https://acme.example"}
    assert get_store_entries(auth_store) == {
        "gitlab": {"type": "api", "key": "SECRET-1", "metadata": metadata}
    }
