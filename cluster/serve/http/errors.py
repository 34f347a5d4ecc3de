"""Our errors as HTTP responses, in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from shardstep.cluster.api import errors
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, brief
from shardstep.cluster.openai.encoding import to_json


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
    UnknownModel: (404, "invalid_request_error", "model_not_found"),
    TooSlow: (408, "invalid_request_error", InvalidRequest.code),
    TooLarge: (413, "invalid_request_error", InvalidRequest.code),
    errors.Overloaded: (429, "rate_limit_error", errors.Overloaded.code),
    errors.Unavailable: (503, "server_error", errors.Unavailable.code),
    ShardstepError: (500, "server_error", ShardstepError.code),
}
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, _HEADERS.get(status), "application/json")


def error_body(error: ShardstepError) -> dict[str, Any]:
    _, kind, code = _STATUS_TYPE_AND_CODE[type(error)]
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "param", None), "code": code}}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # Starlette found no such route, or no such method.
        refusal = InvalidRequest(f"{error.detail}: {request.method} {brief(request.scope['path'])}.")
        return Response(to_json(error_body(refusal)), error.status_code, error.headers, "application/json")
    ours = error if isinstance(error, ShardstepError) else ShardstepError("The server has a fault.")
    request.state.access.error = ours.code
    return json_response(error_body(ours), _STATUS_TYPE_AND_CODE[type(ours)][0])


EXCEPTION_HANDLERS = dict.fromkeys((ShardstepError, HTTPException, ClientDisconnect, Exception), _error_response)
