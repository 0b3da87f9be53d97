"""Access control: token authentication, and protection against CSRF and DNS rebinding."""

import hashlib
import hmac
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

TOKEN_ENV_VAR = "DUSKFUSE_TOKEN"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
STATIC_DIRECTORY = Path(__file__).parent / "page"
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
INVALID_TOKEN_MESSAGE = "That token is wrong. Check it, and try again."
STALE_TOKEN_MESSAGE = "The token has changed since you logged in. Enter the new one."
INVALID_HOST_MESSAGE = (
    "The Host header must be the server's own address or a loopback address. "
    f"To use another host name, for example behind a proxy, set {TOKEN_ENV_VAR}.\n"
)
CROSS_ORIGIN_MESSAGE = (
    "Cross-origin requests are forbidden. "
    f"Behind a proxy, set {TOKEN_ENV_VAR} and forward the X-Forwarded-Host header.\n"
)


def make_auth_middleware(host: str, port: int, token: str | None) -> Any:
    """Return an aiohttp middleware that authorizes requests and adds `SECURITY_HEADERS`.

    Cross-origin requests receive status 403, with or without a `token`.

    Args:
        host: The host on which the server listens.
        port: The port on which the server listens, which is part of the login cookie's name.
        token: The secret that clients must send in the login form or as a bearer token. If it is
            None, the Host header must be `host` or one of `LOOPBACK_HOSTS`.
    """
    token_digest = _compute_digest(token or "")

    def matches_token(digest: str) -> bool:
        return hmac.compare_digest(_compute_digest(digest), _compute_digest(token_digest))

    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Without a token, the Host header is the only defense against DNS rebinding.
        if not (token or request.url.host in (host, *LOOPBACK_HOSTS)):
            return web.Response(status=403, text=INVALID_HOST_MESSAGE)
        if _is_cross_origin(request, allow_proxy=bool(token)):
            return web.Response(status=403, text=CROSS_ORIGIN_MESSAGE)
        if not token or request.path == "/page.css":  # The login form uses the stylesheet.
            return await handler(request)
        # Browsers send a host's cookies to all of its ports, so each server needs its own name.
        cookie_name = f"duskfuse-{port}"
        if request.path == "/" and request.method == "POST":
            form = await request.post()
            submitted_digest = _compute_digest(str(form.get("token", "")).strip())
            if not matches_token(submitted_digest):
                return _make_login_response(INVALID_TOKEN_MESSAGE)
            query = f"?{request.rel_url.raw_query_string}" if request.query else ""
            response = web.Response(status=303, headers={"Location": f"./{query}"})
            is_https = request.headers.get("Origin", "").startswith("https:")
            response.set_cookie(
                cookie_name, submitted_digest, httponly=True, samesite="Strict", secure=is_https
            )
            return response
        scheme, _, bearer_token = request.headers.get("Authorization", "").partition(" ")
        if matches_token(request.cookies.get(cookie_name, "")) or (
            scheme.lower() == "bearer" and matches_token(_compute_digest(bearer_token.strip()))
        ):
            return await handler(request)
        return _make_login_response(STALE_TOKEN_MESSAGE if cookie_name in request.cookies else "")

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await authorize_request(request, handler)
        response.headers.update(SECURITY_HEADERS)
        return response

    return handle_request


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _is_cross_origin(request: web.Request, allow_proxy: bool) -> bool:
    """Return whether another origin sent `request`, according to headers that no page can forge.

    A proxy may rewrite Host, but it preserves the browser's Origin and Sec-Fetch-Site.
    """
    origin = request.headers.get("Origin")
    fetch_site = request.headers.get("Sec-Fetch-Site")
    if fetch_site in ("cross-site", "same-site"):
        return request.path != "/" or request.method != "GET"  # Other sites may link to the UI.
    if origin is None or (allow_proxy and fetch_site == "same-origin"):
        return False
    forwarded_host = request.headers.get("X-Forwarded-Host") if allow_proxy else None
    return origin.partition("://")[2] not in (request.host, forwarded_host)


def _make_login_response(message: str) -> web.Response:
    html = (STATIC_DIRECTORY / "login.html").read_text("utf-8").replace("{message}", message)
    headers = {"WWW-Authenticate": 'Bearer realm="duskfuse"'}
    return web.Response(status=401, text=html, content_type="text/html", headers=headers)
