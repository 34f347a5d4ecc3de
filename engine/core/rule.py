"""How the ranks pick one sequence's tokens."""

from collections.abc import Sequence
from typing import NamedTuple


class SamplingRule(NamedTuple):
    """How to pick one sequence's tokens. The driver has resolved every default."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    num_alternatives: int = -1
    """-1 asks for no logprobs, 0 for the token's own only."""
    num_prompt_alternatives: int = -1
    stop_token_ids: Sequence[int] = ()
    """In ascending order."""
    min_length: int = 0
    """No stop token is sampled at a position below this."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias_ids: Sequence[int] = ()
    bias_values: Sequence[float] = ()
    processors: Sequence[tuple[str, str]] = ()
    """Each as an import path from the pool's own list, and its arguments in JSON."""
    grammar: str = ""
    """In llguidance's form."""
    grammar_seconds: float = 0.0
    """What it took the driver to compile. Rank 0 must find that time too, inside a step."""
    cache_salt: str = ""
    """Only sequences with the same one share cached prefixes."""

    @property
    def runs_on_host(self) -> bool:
        """Whether rank 0 must see the last token before it can sample the next."""
        return bool(self.processors or self.grammar)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
