"""How the ranks pick one sequence's tokens: a request's `Sampling`, with every default resolved by the driver."""

from collections import namedtuple
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardstep.engine.core.sampling import PLAIN_DEFAULTS


class _ResolvedFields(NamedTuple):
    """The fields that the driver works out from the request and the model."""

    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    choice: int = 0
    """The sequence's index among the request's choices. Random draws are keyed by it."""
    num_alternatives: int = -1
    """-1 asks for no logprobs, 0 for the token's own only. The next field is the same for the prompt."""
    num_prompt_alternatives: int = -1
    stop_token_ids: Sequence[int] = ()
    """In ascending order."""
    min_length: int = 0
    """No stop token is sampled at a position below this."""
    bias_ids: Sequence[int] = ()
    bias_values: Sequence[float] = ()
    processors: Sequence[tuple[str, str]] = ()
    """Each is an import path from the pool's own list, with its arguments in JSON."""
    grammar: str = ""
    """In llguidance's form."""
    grammar_seconds: float = 0.0
    """How long the driver took to compile the grammar. Rank 0 will take as long, inside a step."""
    reasoning_limit: int = -1
    """After this many tokens of reasoning, `reasoning_close_ids` are forced. -1 is no limit."""
    reasoning_open: str = ""
    """A regex on the output's bytes, with a special token as its id between two 0xFF. Empty if the prompt opened it."""
    reasoning_close: str = ""
    reasoning_close_ids: Sequence[int] = ()
    cache_salt: str = ""
    """Only sequences with the same salt share cached prefixes."""
    processes_logprobs: bool = False
    """Whether the output's logprobs are those of the distribution that is sampled from."""
    adapter_number: int = 0
    """That of a loaded adapter, or 0 for none."""


if TYPE_CHECKING:  # A type checker cannot see the plain fields, so it takes any other name for one.

    class _AllFields(_ResolvedFields):
        def __getattr__(self, plain_field: str) -> Any: ...

else:  # A named tuple cannot inherit fields, so the two sets are joined here.
    _defaults = _ResolvedFields._field_defaults | PLAIN_DEFAULTS
    _AllFields = namedtuple("_AllFields", _defaults, defaults=_defaults.values())


class SamplingRule(_AllFields):
    """A named tuple of the resolved fields above, and of each plain field of `Sampling`, such as `top_k`."""

    __slots__ = ()

    @property
    def runs_on_host(self) -> bool:
        """Whether rank 0 must see the last token before it can sample the next."""
        return bool(self.processors or self.grammar or self.reasoning_limit >= 0)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
