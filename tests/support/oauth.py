"""A loopback OAuth server built on Authlib, with a model endpoint that accepts its tokens."""

import json
import os
import threading
import time
import warnings
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import httpx
from attrs import evolve
from authlib.oauth2 import rfc6749, rfc6750, rfc7636, rfc8628
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload

import modelport as mp
from modelport.adapters.auth.stores import FileAuthStore
from modelport.adapters.system import SystemClock

from .server import Server, respond_with_body, respond_with_chunks
from .streams import openai_chat

CLIENT_ID = "modelport-tests"
MANUAL_REDIRECT_URI = "https://corp.example/show-code"


class _OAuthClient(rfc6749.ClientMixin):
    def __init__(self, client_secret):
        self.client_secret = client_secret

    def get_client_id(self):
        return CLIENT_ID

    def get_allowed_scope(self, scope):
        return scope

    def check_redirect_uri(self, uri):
        return uri == MANUAL_REDIRECT_URI or uri.startswith("http://127.0.0.1:")

    def check_client_secret(self, secret):
        return secret == self.client_secret

    def check_endpoint_auth_method(self, method, endpoint):
        return method == ("client_secret_basic" if self.client_secret else "none")

    def check_response_type(self, response_type):
        return response_type == "code"

    def check_grant_type(self, grant_type):
        return True


class _CredentialRecord(SimpleNamespace):
    """An authorization code or a token, as Authlib stores it."""

    def get_redirect_uri(self):
        return self.redirect_uri

    def get_scope(self):
        return self.scope

    def check_client(self, client):
        return True


class _GrantMixin:
    TOKEN_ENDPOINT_AUTH_METHODS = ("none", "client_secret_basic")

    def authenticate_user(self, _credential):
        return "user"


class _CodeGrant(_GrantMixin, rfc6749.AuthorizationCodeGrant):
    def save_authorization_code(self, code, request):
        self.server.authorization_codes[code] = _CredentialRecord(
            **{"scope": None, **request.payload.data}, code=code
        )

    def query_authorization_code(self, code, client):
        return self.server.authorization_codes.get(code)

    def delete_authorization_code(self, record):
        del self.server.authorization_codes[record.code]


class _RefreshGrant(_GrantMixin, rfc6749.RefreshTokenGrant):
    INCLUDE_NEW_REFRESH_TOKEN = True

    def authenticate_refresh_token(self, token):
        return self.server.tokens.get(token)

    def revoke_old_credential(self, record):
        del self.server.tokens[record.refresh_token]


class _DeviceGrant(_GrantMixin, rfc8628.DeviceCodeGrant):
    def query_device_credential(self, device_code):
        return self.server.device_credentials.get(device_code)

    def query_user_grant(self, user_code):
        return self.server.user_decisions.get(user_code)

    def should_slow_down(self, credential):
        return credential.pop("slow_down", False)


class _DeviceEndpoint(rfc8628.DeviceAuthorizationEndpoint):
    def get_verification_uri(self):
        return "https://corp.example/device"

    def save_device_credential(self, client_id, scope, credential_fields):
        credential = rfc8628.DeviceCredentialDict(credential_fields, client_id=client_id, scope=scope)
        self.server.device_credentials[credential_fields["device_code"]] = credential


class _OAuthRequest(rfc6749.OAuth2Request):
    args = form = None

    def __init__(self, exchange):
        headers = httpx.Headers(exchange.headers)
        super().__init__(exchange.method, f"https://corp.example{exchange.path}", headers=headers)
        self.args = dict(parse_qsl(urlsplit(exchange.path).query))
        self.form = dict(parse_qsl(exchange.body.decode()))
        self.payload = BasicOAuth2Payload(self.args | self.form)


class OAuthServer(rfc6749.AuthorizationServer):
    """An OAuth server with single-use refresh tokens.

    `routes` maps each path to its handler, and `grant_types` lists the grant type of each token request.
    """

    def __init__(self, lifetime_s=3600, client_secret=""):
        super().__init__()
        self.client = _OAuthClient(client_secret)
        self.authorization_codes, self.tokens, self.device_credentials, self.user_decisions = {}, {}, {}, {}
        self.grant_types, self.issued_tokens = [], []
        self.should_approve = True
        self.on_token_request = lambda: None
        self._lock = threading.Lock()
        self.token_generator = rfc6750.BearerTokenGenerator(
            lambda **_: f"SECRET-access-{len(self.issued_tokens)}",
            lambda **_: f"SECRET-refresh-{len(self.issued_tokens)}",
            lifetime_s,
        )
        self.register_token_generator("default", self.token_generator)
        self.register_grant(_CodeGrant, [rfc7636.CodeChallenge()])
        self.register_grant(_RefreshGrant)
        self.register_grant(_DeviceGrant)
        self.register_endpoint(_DeviceEndpoint)
        self.routes = {
            "/oauth/authorize": self.handle_authorization_request,
            "/oauth/token": self.handle_token_request,
            "/oauth/device": self.handle_device_request,
            "/v1/chat/completions": self.handle_chat_request,
        }
        self.http_server = Server(lambda exchange: self.routes[urlsplit(exchange.path).path](exchange))
        self.url = self.http_server.url

    def __enter__(self):
        self.http_server.__enter__()
        return self

    def __exit__(self, *exception):
        self.http_server.__exit__(*exception)

    def query_client(self, client_id):
        return self.client if client_id == CLIENT_ID else None

    def save_token(self, token, request):
        self.issued_tokens.append(token)
        self.tokens[token["refresh_token"]] = _CredentialRecord(**{"scope": None, **token})

    def send_signal(self, *_args, **_kwargs):
        pass

    def create_oauth2_request(self, request):
        return request if isinstance(request, _OAuthRequest) else _OAuthRequest(request)

    def handle_response(self, status, body, headers):
        body_bytes = json.dumps(body).encode() if isinstance(body, dict) else (body or "").encode()
        return respond_with_body(body_bytes, status, dict(headers))

    def handle_authorization_request(self, exchange):
        request, user = _OAuthRequest(exchange), "user" if self.should_approve else None
        assert request.args["code_challenge_method"] == "S256"
        grant = self.get_consent_grant(request, "user")
        self.create_authorization_response(request, user, grant)(exchange)

    def handle_token_request(self, exchange):
        self.on_token_request()
        with self._lock:
            self.grant_types.append(_OAuthRequest(exchange).form["grant_type"].rpartition(":")[2])
            send_response = self.create_token_response(exchange)
        send_response(exchange)

    def handle_device_request(self, exchange):
        self.create_endpoint_response("device_authorization", exchange)(exchange)

    def has_valid_token(self, exchange):
        valid_headers = (f"Bearer {record.access_token}" for record in list(self.tokens.values()))
        return exchange.headers.get("authorization") in valid_headers

    def handle_chat_request(self, exchange):
        if self.has_valid_token(exchange):
            respond_with_chunks(*openai_chat.encode_reply(text=["Hi"]))(exchange)
        else:
            respond_with_body(
                {"error": {"message": f"No such token: {exchange.headers['authorization']}"}}, 401
            )(exchange)

    def make_login_entry(self, expires_in_s=3600):
        """Return a stored login with tokens that this server accepts."""
        token = self.token_generator.generate("password", self.client)
        self.save_token(token, None)
        expires_at_ms = int((time.time() + expires_in_s) * 1000)
        return {
            "type": "oauth",
            "refresh": token["refresh_token"],
            "access": token["access_token"],
            "expires": expires_at_ms,
        }

    def revoke_access_tokens(self):
        for record in self.tokens.values():
            record.access_token = "revoked"

    def make_config(self, **oauth_options):
        """Return a config that declares the provider `corp`."""
        endpoint_paths = {
            "tokenURL": "token",
            "authorizationURL": "authorize",
            "deviceAuthorizationURL": "device",
        }
        endpoint_urls = {key: f"{self.url}/oauth/{path}" for key, path in endpoint_paths.items()}
        provider = {
            "protocol": "openai-chat",
            "options": {"baseURL": f"{self.url}/v1"},
            "models": {"m": {}, "other": {}},
            "oauth": {"clientId": CLIENT_ID, "scope": "models offline", **endpoint_urls, **oauth_options},
        }
        return {"model": "corp/m", "provider": {"corp": provider}}

    def make_layer(self, store, clock=None, **oauth_options):
        layer = mp.layers.isolated(config=self.make_config(**oauth_options), catalog={})
        return evolve(layer, auth=store, clock=clock or SystemClock())


def make_auth_store(directory, **entries):
    """Create a file store in `directory`. Each keyword is a provider's entry, with `_` for `-` in its id."""
    store = FileAuthStore({"HOME": str(directory)})
    mp.unwrap(store.update(lambda _: {name.replace("_", "-"): entry for name, entry in entries.items()}))
    return store


def get_store_entries(store):
    return mp.unwrap(store.entries())


def visit_url(url, follow_redirects=True):
    """Send a GET request to `url`, simulating the user's browser."""
    with httpx.Client(trust_env=False, follow_redirects=follow_redirects) as browser:
        return browser.get(url)


def get_reply_text(llm, model=None, **settings):
    return mp.unwrap(llm.generate(mp.Request("Hello", model=model, **settings))).text


def run_in_child_process(function):
    """Run `function` in a forked process, and return its pid. It exits with 0 if the result is truthy."""
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return pid
