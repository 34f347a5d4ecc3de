"""What goes into a scheduler and what comes out. Named tuples: they are cheap to make and the wire carries them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardstep.engine.core.history import History
from shardstep.engine.core.rule import SamplingRule

NO_TOKEN = -1
"""What the sampler returns for a row that it cannot sample, or that it puts off to a later step."""

NO_STATE = -1

GRAMMAR_FAULT = "The output cannot be held to its json_schema, regex or tools"
"""How the error of such a sample begins."""

FinishReason = Literal["stop", "length", "error"]


class Admit(NamedTuple):
    """Continue the prompt `token_ids` until a stop token, or until there are `max_length` tokens in all.

    The limits are absolute and random draws are keyed by position, so admitting a prompt together with some of its
    output gives the rest of that same output.
    """

    sequence_id: int
    token_ids: Sequence[int]
    num_prompt_tokens: int
    max_length: int
    rule: SamplingRule
    num_choices: int = 1
    """The further choices take the ids that follow."""
    priority: int = 0
    holds_pages: bool = False
    """Whether its pages stay in use once it has finished, until a `Cancel`."""
    owner: str = ""
    """Slots, pages and tokens are shared fairly between owners."""
    resumed: Sequence[tuple[int, Sequence[int]]] = ()
    """The choices to carry on, each with its output so far. If there are none, all choices start."""
    max_new_tokens: int | None = None
    """Ends each choice after that many further tokens, as `max_length` would."""


class Cancel(NamedTuple):
    """Forget a sequence, and free what it holds. An unknown id does nothing: the sequence may have just finished."""

    sequence_id: int
    as_finished: bool = False
    """End it as a stop token would, so that it still holds its pages if it asked to."""


Command = Admit | Cancel


class RequestTag:
    """Stands for one request. The sampler keeps what a request's choices share for as long as this lives."""

    def __init__(self, owner: str = "") -> None:
        self.owner = owner


class StateUse(NamedTuple):
    """The slots of recurrent state that a segment reads and writes. No other segment of the step uses a written one."""

    source: int
    """It has the state before the first token. At the start of a sequence it is `NO_STATE`."""
    targets: dict[int, int]
    """By the index of a token in the segment, the slot for the state after it. The last token always has one."""


class Segment(NamedTuple):
    """A run of one sequence's tokens that a step computes."""

    sequence_id: int
    start: int
    """The position of the first token."""
    token_ids: array[int]
    """An id below zero is not known yet: `~id` is its index among the samples of the step before."""
    tables: list[array[int]]
    """A page table for each layer group. Entries that have left the group's window are `NO_PAGE`."""
    rule: SamplingRule
    scored: range
    """The positions whose logits give the logprob of the prompt's next token."""
    samples: bool
    """Whether the segment ends at the sequence's last token, so that a new one is sampled."""
    history: History
    tag: RequestTag
    states: StateUse | None = None
    """None unless the model has recurrent layers."""
    is_long: bool = False
    """Whether the sequence has outgrown the model's short context."""
    drafts: Sequence[int] = ()
    """Guesses at the tokens that follow. The step computes them too, and samples after each."""
    draft_room: int = 0
    """How many drafts the tables have room for. Before a step runs, its runner may put in others, up to this many."""
    draw_offset: int = 0
    """Added to a position for its random draw. A drafter that has seen only the end of a sequence sets it."""

    @property
    def is_decode(self) -> bool:
        return self.samples and len(self.token_ids) == 1 and self.start >= self.history.num_prompt_tokens


@dataclass
class Plan:
    """A step, in the order in which it must be carried out. A move is a source and a destination: pages, or states."""

    swaps_out: list[tuple[int, int]] = field(default_factory=list)
    state_swaps_out: list[tuple[int, int]] = field(default_factory=list)
    swaps_in: list[tuple[int, int]] = field(default_factory=list)
    state_swaps_in: list[tuple[int, int]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    is_awaited: bool = False
    """Whether it must be committed before the next step is planned."""
    least_chance: float = 1.0
    """A draft that is less likely than this to be accepted is not worth its row."""


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()
    error: str | None = None
    """Why the id is `NO_TOKEN`. None if the row was only put off."""


class Output(NamedTuple):
    """One new token of one sequence."""

    sequence_id: int
    sample: Sample
    finish_reason: FinishReason | None


class Scored(NamedTuple):
    """The logprob of one more of a sequence's prompt tokens."""

    sequence_id: int
    sample: Sample


class Started(NamedTuple):
    """The first of a request's sequences has entered a batch."""

    sequence_id: int
    num_cached_tokens: int


class Drafted(NamedTuple):
    """What one step's drafts for one sequence came to."""

    sequence_id: int
    num_drafted: int
    num_accepted: int


class Load(NamedTuple):
    running: int = 0
    pages_in_use: int = 0
    preemptions: int = 0
    swaps: int = 0


class Report(NamedTuple):
    """What one step did, for the driver."""

    started: list[Started]
    scored: list[Scored]
    outputs: list[Output]
    load: Load
    num_prefilled: int = 0
    """The tokens computed, but for those that decoding computes one at a time."""
    num_decoded: int = 0
    drafted: Sequence[Drafted] = ()
