"""An OpenID provider on loopback, in the place of Hugging Face's. It signs in whoever `user` is at the time."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
from joserfc import jwt
from joserfc.jwk import RSAKey

CLIENT_ID, CLIENT_SECRET = "stand-in-client", "stand-in-client-secret"


def user(name, **claims):
    return {"sub": f"id-of-{name}", "preferred_username": name, "name": name, **claims}


class StandInSignIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = RSAKey.generate_key(2048, auto_kid=True)
        self.user, self.lifetime = None, 3600
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        """What a Space with `hf_oauth: true` is given."""
        return {
            "OAUTH_CLIENT_ID": CLIENT_ID,
            "OAUTH_CLIENT_SECRET": CLIENT_SECRET,
            "OAUTH_SCOPES": "openid profile",
            "OPENID_PROVIDER_URL": self.url,
        }

    def sign_in(self, url, user, lifetime=3600):
        """The headers of a browser that has been through the app's sign-in."""
        self.user, self.lifetime = user, lifetime
        leaving = httpx.get(f"{url}login/huggingface", timeout=60)
        callback = httpx.get(leaving.headers["location"], timeout=60).headers["location"]
        return _session(httpx.get(callback, headers=_session(leaving), timeout=60))


def _session(response):
    return {"Cookie": f"session={response.cookies['session']}"}  # a cookie jar would hold it back, for want of TLS


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url, address = self.server.url, urlsplit(self.path)
        if address.path == "/authorize":
            asked = dict(parse_qsl(address.query))
            granted = urlencode({"code": asked["nonce"], "state": asked["state"]})
            self.answer({}, 302, Location=f"{asked['redirect_uri']}&{granted}")
        elif address.path == "/keys":
            self.answer({"keys": [self.server.key.as_dict(private=False)]})
        else:
            endpoints = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
            self.answer({"issuer": url} | {name: f"{url}/{path}" for name, path in endpoints.items()})

    def do_POST(self):
        form, now = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())), int(time.time())
        claims = {"iss": self.server.url, "aud": CLIENT_ID, "iat": now, "exp": now + 3600, "nonce": form["code"]}
        identity = jwt.encode({"alg": "RS256", "kid": self.server.key.kid}, claims | self.server.user, self.server.key)
        token = {"access_token": "hf_oauth_standIn", "token_type": "bearer", "expires_in": self.server.lifetime}
        self.answer(token | {"id_token": identity})

    def answer(self, content, status=200, **headers):
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
