"""A refusal's field and kind travel in the trailing metadata, so that a `Client` raises what a pool does."""

from collections.abc import Iterable

from shardstep.cluster.api.errors import ContextExceeded, InvalidRequest, ShardstepError

_PARAM, _REASON = "shardstep-param", "shardstep-reason"
_CONTEXT_EXCEEDED = "context_length_exceeded"


def trailers_of(error: ShardstepError) -> tuple[tuple[str, str], ...]:
    param = ((_PARAM, error.param),) if isinstance(error, InvalidRequest) and error.param else ()
    return (*param, (_REASON, _CONTEXT_EXCEEDED)) if isinstance(error, ContextExceeded) else param


def refusal_from(message: str, trailers: Iterable[tuple[str, str]]) -> InvalidRequest:
    values = dict(trailers)
    kind = ContextExceeded if values.get(_REASON) == _CONTEXT_EXCEEDED else InvalidRequest
    return kind(message, values.get(_PARAM))
