"""What goes into a scheduler and what comes out. Named tuples: they are cheap to make and msgpack carries them."""

from __future__ import annotations

from array import array
from typing import Literal, NamedTuple

MAX_ALTERNATIVES = 20
NO_TOKEN = -1
"""What the sampler returns for logits that are not finite."""


class SamplingRule(NamedTuple):
    """How to pick one sequence's tokens. The driver has resolved every default."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    num_alternatives: int = -1
    """-1 asks for no logprobs, 0 for the token's own only."""


class Admit(NamedTuple):
    """Continue `token_ids` until a stop token, or until there are `max_length` tokens in all.

    The limit is absolute and random draws are keyed by position, so admitting a prompt together with some of its
    output gives the rest of that same output.
    """

    sequence_id: int
    token_ids: list[int]
    max_length: int
    stop_token_ids: list[int]
    rule: SamplingRule


class Cancel(NamedTuple):
    """Forget a sequence. An unknown id does nothing: the sequence may have just finished."""

    sequence_id: int


Command = Admit | Cancel


class Segment(NamedTuple):
    """A run of one sequence's tokens that a step computes."""

    sequence_id: int
    start: int
    """The position of the first token."""
    token_ids: array[int]
    """An id below zero is not known yet: `~id` is its index among the samples of the step before."""
    pages: array[int]
    rule: SamplingRule | None
    """Set when the segment ends at the sequence's last token, so that a new one is sampled."""


Plan = list[Segment]


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] | None = None


class Output(NamedTuple):
    """One new token of one sequence."""

    sequence_id: int
    sample: Sample
    finish_reason: Literal["stop", "length", "error"] | None


class Started(NamedTuple):
    """A sequence has entered a batch for the first time."""

    sequence_id: int
    num_cached_tokens: int


class Load(NamedTuple):
    running: int = 0
    pages_in_use: int = 0
    preemptions: int = 0


class Report(NamedTuple):
    """What one step did, for the driver."""

    started: list[Started]
    outputs: list[Output]
    load: Load
