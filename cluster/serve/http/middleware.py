"""What surrounds every HTTP route: the access log with its request ids, and CORS."""

from collections.abc import Sequence
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardstep.cluster.serve.common.access_log import REQUEST_ID_HEADER, AccessRecord

_ID_HEADERS = (REQUEST_ID_HEADER, "request-id")  # The anthropic package reads the second.
_POLLED_PATHS = ("/health", "/metrics")
_CLIENT_HUNG_UP = 499  # As nginx logs it.
_MAX_LOGGED_CHARACTERS = 100


def add_middleware(app: ASGIApp, cors_origins: Sequence[str]) -> ASGIApp:
    """It lies outside Starlette's own, so that the response to a fault gets its headers too."""
    if cors_origins:
        exposed = [*_ID_HEADERS, "retry-after"]
        app = CORSMiddleware(app, cors_origins, ["GET", "POST"], allow_headers=["*"], expose_headers=exposed)
    return _AccessLog(app)


class _AccessLog:
    """A route finds its call's record in `request.state.access`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = " ".join(quote(scope[part][:_MAX_LOGGED_CHARACTERS]) for part in ("method", "path"))
        host, _ = scope.get("client") or ("unknown", 0)
        record = scope["state"]["access"] = AccessRecord(route, host, Headers(scope=scope).get(REQUEST_ID_HEADER))
        status, has_ended = _CLIENT_HUNG_UP, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                ids = [(name.encode(), record.request_id.encode()) for name in _ID_HEADERS]
                status, message["headers"] = message["status"], [*message["headers"], *ids]
            else:
                has_ended = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            record.write(status if has_ended else _CLIENT_HUNG_UP, status == 200 and scope["path"] in _POLLED_PATHS)
