"""Our errors as gRPC statuses, and back, so that a `Client` raises what a pool does."""

from collections.abc import Iterable

import grpc

from shardstep.cluster.api import errors
from shardstep.cluster.api.errors import ContextExceeded, InvalidRequest, ShardstepError

_CODES: dict[type[ShardstepError], grpc.StatusCode] = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.KeyRefused: grpc.StatusCode.UNAUTHENTICATED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_PARAM, _CONTEXT_EXCEEDED = "shardstep-param", ("shardstep-reason", "context_length_exceeded")


def status_of(error: ShardstepError) -> tuple[grpc.StatusCode, tuple[tuple[str, str], ...]]:
    """The code, and the trailing metadata that carries a refusal's field and kind."""
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    param = ((_PARAM, error.param),) if isinstance(error, InvalidRequest) and error.param else ()
    return code, (*param, _CONTEXT_EXCEEDED) if isinstance(error, ContextExceeded) else param


def error_from(code: grpc.StatusCode, message: str, trailers: Iterable[tuple[str, str]]) -> ShardstepError:
    kind, values = next((kind for kind in _CODES if _CODES[kind] == code), errors.Unavailable), dict(trailers)
    if kind is not InvalidRequest:
        return kind(message)
    return (ContextExceeded if _CONTEXT_EXCEEDED in values.items() else InvalidRequest)(message, values.get(_PARAM))
