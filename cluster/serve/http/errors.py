"""Our errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from shardstep.cluster.api.errors import (
    ContextExceeded,
    InvalidRequest,
    KeyRefused,
    Overloaded,
    ShardstepError,
    Unavailable,
)
from shardstep.cluster.openai.encoding import to_json


class UnknownModel(InvalidRequest):
    pass


class TooLarge(InvalidRequest):
    pass


class TooSlow(InvalidRequest):
    pass


_KINDS: dict[type[ShardstepError], tuple[int, str, str]] = {
    InvalidRequest: (400, "invalid_request_error", InvalidRequest.code),
    ContextExceeded: (400, "invalid_request_error", "context_length_exceeded"),
    KeyRefused: (401, "invalid_request_error", "invalid_api_key"),
    UnknownModel: (404, "invalid_request_error", "model_not_found"),
    TooSlow: (408, "invalid_request_error", InvalidRequest.code),
    TooLarge: (413, "invalid_request_error", InvalidRequest.code),
    Overloaded: (429, "rate_limit_error", Overloaded.code),
    Unavailable: (503, "server_error", Unavailable.code),
    ShardstepError: (500, "server_error", ShardstepError.code),
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, _HEADERS.get(status), "application/json")


def error_body(error: ShardstepError) -> dict[str, Any]:
    _, kind, code = _KINDS[type(error)]
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "param", None), "code": code}}


def error_response(error: ShardstepError, status: int | None = None) -> Response:
    return json_response(error_body(error), status or _KINDS[type(error)][0])
