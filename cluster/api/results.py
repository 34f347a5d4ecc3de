"""What a request gives back, and what a pool says of itself."""

from dataclasses import dataclass, field
from typing import Literal

from shardstep.cluster.api.errors import ShardstepError

FinishReason = Literal["stop", "tool_calls", "length", "cancelled", "timeout", "error"]
State = Literal["serving", "paused", "asleep", "recovering", "draining", "closed", "failed"]
HEALTHY_STATES = ("serving", "paused", "asleep")


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompt tokens that the prefix cache supplied."""
    completion_tokens: int = 0
    """The sum over all choices."""
    reasoning_tokens: int = 0
    """Those of the completion tokens that were reasoning."""
    drafted_tokens: int = field(default=0, compare=False)
    """This and the next follow the pool's load, so equal answers may differ in them, and == leaves them out."""
    accepted_tokens: int = field(default=0, compare=False)
    """The drafted tokens that became part of the completion."""


@dataclass(frozen=True)
class Timings:
    """Seconds from submission. A moment that never came is None."""

    queued: float | None = None
    """When the request's first step began."""
    first_token: float | None = None
    total: float = 0.0


@dataclass(frozen=True)
class Error:
    code: str
    """`invalid_request`, `unavailable` or `internal`."""
    message: str

    @classmethod
    def of(cls, error: ShardstepError) -> "Error":
        return cls(error.code, str(error))


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a chunk it holds what is new: a call's first piece has the id and the name, and each adds to the arguments."""

    index: int
    """The call's place among those of its choice."""
    id: str = ""
    name: str = ""
    arguments: str = ""
    """A JSON object, as text."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    index: int
    text: str
    """The text leaves out the reasoning, the tool calls, the stop string and the stop token."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    """The ids run up to and including the token that caused the stop."""
    logprobs: list[float] | None = None
    """They are those of the model's own distribution, unless `logprobs_mode` is `processed`."""
    top_logprobs: list[dict[int, float]] | None = None
    timestamps: list[float] | None = None
    """Each token's time, in seconds from submission."""
    finish_reason: FinishReason | None = None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What is known of a request as a whole once it has ended."""

    usage: Usage = Usage()
    prompt_logprobs: list[float | None] | None = None
    """None for the first token, which nothing predicts."""
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    seed: int | None = None
    timings: Timings = Timings()
    error: Error | None = None
    weights_version: int = 0
    """The weights that every token came from: 0 at the start, and one more with each update."""


@dataclass(frozen=True, kw_only=True)
class Result(Summary):
    request_id: str
    choices: list[Choice]
    """Empty if the request was refused."""


@dataclass(frozen=True, kw_only=True)
class Chunk(Choice):
    """What is new in one choice. Only a request's last chunk has `usage` and the fields after it."""

    request_id: str
    usage: Usage | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    seed: int | None = None
    timings: Timings | None = None
    error: Error | None = None
    weights_version: int | None = None


@dataclass(frozen=True)
class Worker:
    replica: int
    rank: int
    pid: int
    node: str
    device: str
    weight_bytes: int
    cache_bytes: int
    """The size of this rank's shard of the cache when full. Memory is taken only as pages are used."""
    kernels: str


@dataclass(frozen=True)
class Status:
    state: State
    running: int
    """This and `waiting` count a request once for each of its choices."""
    waiting: int
    pages_total: int
    pages_in_use: int
    """Pages that are kept only for prefix hits do not count."""
    preemptions: int
    swaps: int
    restarts: int
    exact: bool
    workers: list[Worker]
    quantization: str = ""
    """How the weights are quantised, such as `gptq int4`. It is empty if they are not."""
    cache_dtype: str = ""
    weights_version: int = 0
    drafter: str = ""
    """What drafts tokens: `off`, `lookup`, `mtp` or `draft_model`."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    adapters: list[str] = field(default_factory=list)
