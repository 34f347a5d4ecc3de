"""The errors that users see. Each message names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardstep.engine.errors import EngineError


class ShardstepError(Exception):
    """Any fault that Shardstep reports, such as a pool that cannot start."""

    code = "internal"


class InvalidRequest(ShardstepError):
    """The request cannot be served as it is. Sending it again will not help."""

    code = "invalid_request"

    def __init__(self, message: str = "", param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The field at fault, if there is one, such as `prompt`, `timeout` or a sampling field."""


class ContextExceeded(InvalidRequest):
    """The prompt leaves no room for an answer. OpenAI's clients shorten a conversation when they are told so."""

    def __init__(self, message: str = "", param: str | None = None, num_tokens: int = 0, max_tokens: int = 0) -> None:
        super().__init__(message, param)
        self.num_tokens, self.max_tokens = num_tokens, max_tokens
        """The prompt's length and the most that would do, or 0 if it was refused before it was tokenised."""


class Overloaded(ShardstepError):
    """The queue is full. Try again later."""

    code = "overloaded"


class Unavailable(ShardstepError):
    """The pool is closed, has failed or cannot be reached."""

    code = "unavailable"


class KeyRefused(Unavailable):
    """The server asks for an API key, and this caller has none that it knows."""

    code = "unauthenticated"


class Forbidden(KeyRefused):
    """The call would change the pool, and the caller's key is no admin key or the server has none."""

    code = "permission_denied"


class InvalidOption(ShardstepError, ValueError):
    """An option has an unknown name or an impossible value."""


@contextmanager
def engine_errors_as(kind: type[ShardstepError]) -> Iterator[None]:
    """For engine code that the driver runs itself. Its messages are written for users already."""
    try:
        yield
    except EngineError as error:
        raise kind(str(error)) from None


def brief(value: object, limit: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value) if not isinstance(value, int) or value.bit_length() < 256 else "a huge integer"
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def describe(error: BaseException, limit: int = 400) -> str:
    """Another library's error as one line."""
    return " ".join(str(error).split())[:limit] or type(error).__name__


def error_of(code: str, message: str) -> ShardstepError:
    """The exception that stands for a result's `error`."""
    return next((kind for kind in (InvalidRequest, Unavailable) if kind.code == code), ShardstepError)(message)


def as_unavailable(error: Exception) -> Unavailable:
    return Unavailable(
        str(error) if isinstance(error, ShardstepError) else f"{type(error).__name__}: {describe(error)}"
    )
