"""What the ledger says has happened to a request, for whoever writes its result."""

from typing import NamedTuple

from shardstep.cluster.api.results import Error, FinishReason
from shardstep.cluster.requests.open_request import OpenRequest
from shardstep.engine.core.messages import Sample


class Began(NamedTuple):
    """Its first step has begun. This comes once, however often the request is preempted or moved."""

    request: OpenRequest
    num_cached_tokens: int


class PromptScored(NamedTuple):
    request: OpenRequest
    sample: Sample


class TokenSampled(NamedTuple):
    request: OpenRequest
    choice: int
    sample: Sample
    finish_reason: FinishReason | None


class DraftsVerified(NamedTuple):
    """It comes before the tokens of its step."""

    request: OpenRequest
    num_drafted: int
    num_accepted: int


class CutShort(NamedTuple):
    """It ends before all its choices have."""

    request: OpenRequest
    reason: FinishReason
    error: Error | None


Event = Began | PromptScored | DraftsVerified | TokenSampled | CutShort
