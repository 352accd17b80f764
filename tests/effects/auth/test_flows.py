import asyncio
import socket
import threading
from urllib.parse import parse_qsl, urlsplit

import pytest
from attrs import evolve
from returns.result import Success

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.adapters.system import LoopbackListenerFactory
from modelport.testing import FakeClock
from tests.support.oauth import MANUAL_REDIRECT_URI, OAuthServer, get_reply_text, get_store_entries, visit_url
from tests.support.server import respond_with_body, wait_until

BROWSER_METHOD_INDEX, DEVICE_METHOD_INDEX, API_KEY_METHOD_INDEX = range(3)


def parse_query(url):
    return dict(parse_qsl(urlsplit(url).query))


def get_redirect_port(authorization):
    return urlsplit(parse_query(authorization.url)["redirect_uri"]).port


def is_port_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


def get_failure_reason(result):
    assert isinstance(result.failure(), mp.LoginFailed)
    return result.failure().reason


def test_config_declares_login_methods(issuer, auth_store):
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        methods = mp.unwrap(llm.login_methods("corp"))
    assert [(method.label, method.type) for method in methods] == [
        ("Browser", "oauth"),
        ("Device code", "oauth"),
        ("API key", "api"),
    ]


@pytest.mark.parametrize("client_secret", ["", "SECRET-of-the-client"])
def test_browser_login_applies_immediately_and_closes_listener(auth_store, client_secret):
    with (
        OAuthServer(client_secret=client_secret) as issuer,
        mp.LLM(issuer.make_layer(auth_store, clientSecret=client_secret)) as llm,
    ):
        assert llm.generate("Hello").failure().kind == "auth_error"
        authorization = mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX))
        assert (authorization.method, parse_query(authorization.url)["scope"]) == ("auto", "models offline")
        assert visit_url(authorization.url).status_code == 200
        mp.unwrap(llm.callback(authorization))
        assert get_reply_text(llm) == "Hi"
    assert not is_port_listening(get_redirect_port(authorization))
    assert (
        get_store_entries(auth_store)["corp"].items()
        >= {"type": "oauth", "refresh": "SECRET-refresh-0"}.items()
    )


def test_async_browser_login_does_not_block_event_loop(issuer, auth_store):
    async def run_browser_login():
        async with mp.AsyncLLM(issuer.make_layer(auth_store)) as llm:
            authorization = mp.unwrap(await llm.authorize("corp", BROWSER_METHOD_INDEX))
            callback_result, _ = await asyncio.gather(
                llm.callback(authorization), asyncio.to_thread(visit_url, authorization.url)
            )
            mp.unwrap(callback_result)
            return mp.unwrap(await llm.generate("Hello")).text

    assert asyncio.run(run_browser_login()) == "Hi"


def test_unrelated_requests_do_not_complete_login_and_are_not_echoed(issuer, auth_store):
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX))
        address, state = (
            ("127.0.0.1", get_redirect_port(authorization)),
            parse_query(authorization.url)["state"],
        )
        unrelated_paths = [
            "/favicon.ico",
            "/callback?code=MARK&state=é",
            "/callback?error=<MARK>",
            f"/?state={state}",
        ]
        with socket.create_connection(address), socket.create_connection(address) as malformed_connection:
            malformed_connection.sendall(b"<MARK> / HTTP/1.0\r\n\r\n")
            assert b"MARK" not in malformed_connection.makefile("rb").read()
            for path in unrelated_paths:
                response = visit_url(f"http://127.0.0.1:{address[1]}{path}")
                assert (response.status_code, "MARK" in response.text) == (404, False)
            visit_url(authorization.url)
            mp.unwrap(llm.callback(authorization))
    assert issuer.grant_types == ["authorization_code"]


def test_listener_binds_loopback_and_closes_on_timeout():
    listener = mp.unwrap(LoopbackListenerFactory().listen("localhost", 0, lambda _: False, 0.05))
    assert listener.server_address[0] == "127.0.0.1"
    assert wait_until(lambda: not is_port_listening(listener.port))


def test_denied_browser_login_stores_nothing(issuer, auth_store):
    issuer.should_approve = False
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX))
        assert "access_denied" not in visit_url(authorization.url).text
        assert get_failure_reason(llm.callback(authorization)) == "denied"
        assert not is_port_listening(get_redirect_port(authorization))
    assert get_store_entries(auth_store) == {}


@pytest.mark.parametrize("method_index", [BROWSER_METHOD_INDEX, DEVICE_METHOD_INDEX])
def test_unapproved_login_expires(issuer, auth_store, method_index):
    clock = FakeClock()
    clock.after(0, lambda: clock.advance(3600))
    with mp.LLM(issuer.make_layer(auth_store, clock)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", method_index))
        assert get_failure_reason(llm.callback(authorization)) == "expired"
        assert method_index == DEVICE_METHOD_INDEX or not is_port_listening(get_redirect_port(authorization))


@pytest.mark.parametrize("cancel_method", ["cancel", "another login", "close"])
def test_abandoned_login_closes_listener(issuer, auth_store, cancel_method):
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX))
        assert is_port_listening(get_redirect_port(authorization))
        cancel_functions = {
            "cancel": authorization.cancel,
            "another login": lambda: llm.authorize("corp", DEVICE_METHOD_INDEX),
        }
        cancel_functions.get(cancel_method, llm.close)()
        assert not is_port_listening(get_redirect_port(authorization))
        assert get_failure_reason(llm.callback(authorization)) == "abandoned"


@pytest.mark.parametrize("method_index", [BROWSER_METHOD_INDEX, DEVICE_METHOD_INDEX])
def test_login_wait_can_be_aborted_or_cancelled_from_another_thread(issuer, auth_store, method_index):
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        abort = mp.Abort()
        threading.Timer(0.05, abort.abort).start()
        assert (
            llm.callback(mp.unwrap(llm.authorize("corp", method_index)), abort=abort).failure().kind
            == "aborted"
        )
        authorization = mp.unwrap(llm.authorize("corp", method_index))
        threading.Timer(0.05, authorization.cancel).start()
        assert get_failure_reason(llm.callback(authorization)) == "abandoned"


def test_task_cancellation_closes_listener(issuer, auth_store):
    async def cancel_login():
        async with mp.AsyncLLM(issuer.make_layer(auth_store)) as llm:
            authorization = mp.unwrap(await llm.authorize("corp", BROWSER_METHOD_INDEX))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(llm.callback(authorization), 0.02)
            return is_port_listening(get_redirect_port(authorization))

    assert asyncio.run(cancel_login()) is False


def test_port_in_use_error_includes_port(issuer, auth_store):
    with mp.LLM(issuer.make_layer(auth_store, redirectURI=f"{issuer.url}/callback")) as llm:
        assert f"cannot listen on port {issuer.http_server.port}" in str(
            llm.authorize("corp", BROWSER_METHOD_INDEX).failure()
        )


@pytest.mark.parametrize("paste_template", ["{url}", " {code}\n", "{code}#{state}"])
def test_remote_redirect_accepts_pasted_code(issuer, auth_store, paste_template):
    with mp.LLM(issuer.make_layer(auth_store, redirectURI=MANUAL_REDIRECT_URI)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX))
        assert authorization.method == "code"
        assert isinstance(llm.callback(authorization).failure(), mp.InvalidRequest)
        url = visit_url(authorization.url, follow_redirects=False).headers["location"]
        mp.unwrap(llm.callback(authorization, paste_template.format(url=url, **parse_query(url))))
        assert get_reply_text(llm) == "Hi"


@pytest.mark.parametrize(
    ("pasted_text", "expected_message"),
    [
        ("wrong", "invalid_grant"),
        (f"{MANUAL_REDIRECT_URI}?code=c&state=s", "does not match this login's state"),
    ],
)
def test_invalid_code_or_state_fails_login(issuer, auth_store, pasted_text, expected_message):
    with mp.LLM(issuer.make_layer(auth_store, redirectURI=MANUAL_REDIRECT_URI)) as llm:
        result = llm.callback(mp.unwrap(llm.authorize("corp", BROWSER_METHOD_INDEX)), pasted_text)
    assert get_failure_reason(result) == "failed" and expected_message in str(result.failure())


def test_device_login_honors_slow_down_and_retries_server_error(issuer, auth_store):
    def update_device_state():
        (device,) = issuer.device_credentials.values()
        poll_count = len(clock.sleeps)
        device["slow_down"] = poll_count == 2
        issuer.routes["/oauth/token"] = (
            respond_with_body(b"<html>", 502) if poll_count == 4 else issuer.handle_token_request
        )
        if poll_count == 5:
            issuer.user_decisions[authorization.user_code] = ("user", True)

    clock = FakeClock()
    for delay_s in (5, 10, 20, 30, 50):
        clock.after(delay_s, update_device_state)
    with mp.LLM(issuer.make_layer(auth_store, clock)) as llm:
        authorization = mp.unwrap(llm.authorize("corp", DEVICE_METHOD_INDEX))
        assert authorization.url == "https://corp.example/device"
        assert authorization.user_code in authorization.instructions
        mp.unwrap(llm.callback(authorization))
        assert get_reply_text(llm) == "Hi"
    assert clock.sleeps == [5, 5, 10, 10, 20]


@pytest.mark.parametrize("expected_reason", ["denied", "expired"])
def test_device_login_fails_when_denied_or_expired(issuer, auth_store, expected_reason):
    with mp.LLM(issuer.make_layer(auth_store, FakeClock())) as llm:
        authorization = mp.unwrap(llm.authorize("corp", DEVICE_METHOD_INDEX))
        issuer.user_decisions[authorization.user_code] = ("user", False)
        next(iter(issuer.device_credentials.values()))["expires_at"] = (
            1 if expected_reason == "expired" else None
        )
        assert get_failure_reason(llm.callback(authorization)) == expected_reason
    assert get_store_entries(auth_store) == {}


@pytest.mark.parametrize(
    "response_body",
    [
        b"<html>",
        {"error": "invalid_client\x1b[2J"},
        {"device_code": "d", "user_code": "u", "verification_uri": "file:///notes.txt"},
    ],
)
def test_invalid_device_authorization_response_returns_login_failed(issuer, auth_store, response_body):
    issuer.routes["/oauth/device"] = respond_with_body(response_body)
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        result = llm.authorize("corp", DEVICE_METHOD_INDEX)
    assert get_failure_reason(result) == "failed" and str(result.failure()).isprintable()


@pytest.mark.parametrize(
    ("oauth_options", "expected_message"),
    [
        ({"clientId": ""}, "oauth.clientId is missing"),
        ({"tokenURL": "http://corp.example/token"}, "oauth.tokenURL must be an https:// URL"),
        ({"clientID2": "x"}, 'Did you mean "clientId"'),
        ({"scope": 7}, "oauth.scope must be a string"),
        ({"authorizationURL": None, "deviceAuthorizationURL": None}, 'needs "authorizationURL"'),
    ],
)
def test_invalid_oauth_config_error_names_config_key(issuer, auth_store, oauth_options, expected_message):
    with mp.LLM(issuer.make_layer(auth_store, **oauth_options)) as llm:
        error = llm.login_methods("corp").failure()
    assert isinstance(error, mp.InitError) and expected_message in str(error)


@pytest.mark.parametrize(
    "arguments",
    [
        (9,),
        (-1,),
        ("0",),
        (API_KEY_METHOD_INDEX,),
        (BROWSER_METHOD_INDEX, {"unknown": "x"}),
        (BROWSER_METHOD_INDEX, []),
    ],
)
def test_invalid_method_or_input_returns_invalid_request(issuer, auth_store, arguments):
    with mp.LLM(issuer.make_layer(auth_store)) as llm:
        assert isinstance(llm.authorize("corp", *arguments).failure(), mp.InvalidRequest)


def make_plugin_client(auth_store, *methods):
    plugin = mp.Plugin(name="acme", logins={"openai": methods})
    return mp.LLM(evolve(mp.layers.isolated(), auth=auth_store, plugins=FixedPlugins((plugin,))))


def make_login_starter(entry_fields):
    async def start_login(context):
        async def finish_login(code):
            return Success({**entry_fields, **context.inputs})

        return Success(mp.Authorization("https://acme.example", "code", "Paste it.", finish_login))

    return start_login


def test_plugin_method_supports_prompts_and_custom_refresh(auth_store):
    async def refresh_entry(_context, entry):
        return Success({"access": f"renewed-for-{entry['team']}"})

    prompts = [
        mp.Prompt("kind", "Kind?", [mp.Choice("solo", "Solo"), mp.Choice("team", "Team")]),
        mp.Prompt("team", "Team?", when=mp.When("kind", "solo", "neq"), validate={"x": "Too short."}.get),
    ]
    method = mp.LoginMethod(
        "Acme", prompts, make_login_starter({"access": "a", "refresh": "r", "expires": 1}), refresh_entry
    )
    with make_plugin_client(auth_store, method) as llm:
        for inputs, expected_message in [
            ({"kind": "duo"}, "Choose one of solo, team"),
            ({"kind": "team"}, "value is required"),
            ({"kind": "team", "team": "x"}, "Too short."),
            ({"kind": "solo", "team": "red"}, "only if 'kind' is not 'solo'"),
        ]:
            assert expected_message in str(llm.authorize("openai", 0, inputs).failure())
        mp.unwrap(llm.callback(mp.unwrap(llm.authorize("openai", 0, {"kind": "team", "team": "red"})), "c"))
        headers = mp.unwrap(llm.prepare(mp.Request("Hi", model="openai/gpt-5"))).headers
    assert headers["authorization"] == "Bearer renewed-for-red"


def test_api_key_returned_by_flow_is_stored(auth_store):
    with make_plugin_client(
        auth_store, mp.LoginMethod("Acme", start=make_login_starter({"key": "k"}))
    ) as llm:
        mp.unwrap(llm.callback(mp.unwrap(llm.authorize("openai")), "c"))
    assert get_store_entries(auth_store) == {"openai": {"type": "api", "key": "k"}}


@pytest.mark.parametrize("entry_fields", [{}, {"access": "a\nb"}, {"access": "a", "more": object()}, None])
def test_failing_plugin_stores_nothing(auth_store, entry_fields):
    with make_plugin_client(
        auth_store, mp.LoginMethod("Acme", start=make_login_starter(entry_fields))
    ) as llm:
        assert "its plugin" in str(llm.callback(mp.unwrap(llm.authorize("openai")), "c").failure())
    assert get_store_entries(auth_store) == {}
