"""What the HTTP server needs of each API's replies. It sends them all by one path."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Choice, Result, Usage
from shardstep.cluster.openai.fields import Json
from shardstep.cluster.openai.logprobs import SharedPrompt
from shardstep.cluster.text.tokenizer import Tokenizer

Echo = tuple[Any, list[int]]
"""A prompt as it was given, and its token ids if the call's `needs_prompt_ids` says so."""


class ReplyHead(NamedTuple):
    model: str
    tokenizer: Tokenizer
    key: str
    """The reply's ids are made of it."""
    created: int


class ReplyFormat(Protocol):
    """The reply to one call. After `begin` comes either `whole`, or a stream's `events` and then `end` or `fail`."""

    stream_end: bytes
    """What follows a stream's last event."""
    streams_context_errors: bool
    """Whether a prompt that is too long gets a stream that fails, in place of an HTTP error."""

    def begin(self, buffers: Sequence[ResultBuffer], echoes: Sequence[Echo]) -> list[Json]:
        """The first events. There is a buffer for each request that has been submitted."""

    def whole(self, results: Iterable[Result], echoes: Sequence[Echo]) -> Json: ...

    def events(self, index: int, chunk: Choice, prompt: SharedPrompt) -> list[Json]:
        """`index` numbers the choices of all the call's prompts."""

    def keep_alive(self) -> list[Json]:
        """The events for a stream that has been silent for long."""

    def end(self, usages: Sequence[Usage]) -> list[Json]: ...

    def fail(self, body: Json) -> list[Json]:
        """`body` is the error as this API's responses have it."""


MakeReply = Callable[[ReplyHead], ReplyFormat]
