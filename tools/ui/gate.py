"""Checks every request first. Other users of the node can reach loopback, and other sites can reach a browser."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")  # A tunnel may end at any port.
_POLICY = (
    "default-src 'none'; script-src 'self' '{scripts}'; connect-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; "  # Plotly adds a style sheet of its own.
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
}


class Gate:
    """The token travels in each address. A cookie would also go to every other server on localhost."""

    def __init__(self, app: ASGIApp, token: str, script_hash: str) -> None:
        self._app, self._token = app, token.encode()
        self._headers = _HEADERS | {"content-security-policy": _POLICY.format(scripts=script_hash)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(self._headers)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        await (self._rejection(HTTPConnection(scope)) or self._app)(scope, receive, send_with_headers)

    def _rejection(self, request: HTTPConnection) -> PlainTextResponse | None:
        host = request.headers.get("host", "").lower()
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost. Use an SSH tunnel.", 403)
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if not secrets.compare_digest(request.query_params.get("token", "").encode(errors="replace"), self._token):
            return PlainTextResponse("Open the address that `ithaca ui` printed, with its token.", 401)
        return None
