"""Our errors as HTTP responses, in OpenAI's shape or, on its routes, in Anthropic's."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from shardstep.cluster.api import errors
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, brief
from shardstep.cluster.openai.encoding import to_json
from shardstep.cluster.translations.messages.request import MESSAGES


class UnknownModel(InvalidRequest):
    """The call names a model that this server does not have."""


class TooLarge(InvalidRequest):
    """The body is over the limit."""


class TooSlow(InvalidRequest):
    """The body did not arrive in time."""


_STATUS_TYPE_AND_CODE: dict[type[ShardstepError], tuple[int, str, str]] = {
    InvalidRequest: (400, "invalid_request_error", InvalidRequest.code),
    errors.ContextExceeded: (400, "invalid_request_error", "context_length_exceeded"),
    errors.KeyRefused: (401, "invalid_request_error", "invalid_api_key"),
    errors.Forbidden: (403, "invalid_request_error", errors.Forbidden.code),
    UnknownModel: (404, "invalid_request_error", "model_not_found"),
    TooSlow: (408, "invalid_request_error", InvalidRequest.code),
    TooLarge: (413, "invalid_request_error", InvalidRequest.code),
    errors.Overloaded: (429, "rate_limit_error", errors.Overloaded.code),
    errors.Unavailable: (503, "server_error", errors.Unavailable.code),
    ShardstepError: (500, "server_error", ShardstepError.code),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, _HEADERS.get(status), "application/json")


def error_body(error: ShardstepError, path: str, status: int | None = None) -> dict[str, Any]:
    own_status, kind, code = _STATUS_TYPE_AND_CODE[type(error)]
    if path.startswith(MESSAGES):
        kind = _ANTHROPIC_TYPES.get(status or own_status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": _anthropic_message(error)}}
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "param", None), "code": code}}


def _anthropic_message(error: ShardstepError) -> str:
    """Claude Code compacts its conversation when it reads these very words."""
    if not isinstance(error, errors.ContextExceeded):
        return str(error)
    sizes = f"{error.num_tokens} tokens > {error.max_tokens} maximum" if error.num_tokens else "compact it"
    return f"prompt is too long: {sizes}. {error}"


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):  # Starlette found no such route, or no such method.
        refusal = InvalidRequest(f"{error.detail}: {request.method} {brief(path)}.")
        body = to_json(error_body(refusal, path, error.status_code))
        return Response(body, error.status_code, error.headers, "application/json")
    ours = error if isinstance(error, ShardstepError) else ShardstepError("The server has a fault.")
    request.state.access.error = ours.code
    return json_response(error_body(ours, path), _STATUS_TYPE_AND_CODE[type(ours)][0])


EXCEPTION_HANDLERS = dict.fromkeys((ShardstepError, HTTPException, ClientDisconnect, Exception), _error_response)
