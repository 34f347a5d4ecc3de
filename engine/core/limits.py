"""The settings of a scheduler, and the shape of its cache."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

Policy = Literal["fifo", "prefill_first"]

MIN_STATES = 3


@dataclass(frozen=True)
class Speculation:
    row_cost: float
    """What one more row adds to a step, as a share of a step with one row."""
    has_model: bool = False
    """Whether the runner has a model to draft with. Look-up and grammars need none."""
    max_drafts: int = 7

    def least_chance(self, num_rows: int) -> float:
        """How likely a draft must be to be accepted, to be worth a row in a step that has that many already.

        That is the row's cost over the step's time for each token, with a margin since both are estimates.
        """
        return 0.05 + 1.2 * self.row_cost * num_rows / (1 + self.row_cost * (num_rows - 1))


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int
    max_batch_requests: int
    prefix_cache: bool = True
    policy: Policy = "fifo"
    admission_margin: float = 0.0
    """The share of the pages that a newcomer must leave free, for those that run already to grow into."""
    short_context: int | None = None
    """A sequence that outgrows this length is computed again, because its rotary frequencies change."""
    speculation: Speculation | None = None
    max_adapters: int = 8
    """How many different adapters one step may use."""


@dataclass(frozen=True)
class CacheShape:
    """Layers come in groups of one size and one kind of attention. Any group can take any free page."""

    page_size: int
    windows: tuple[int | None, ...]
    """For each group, how many keys a query sees, itself included. None is all of them."""
    num_pages: int
    num_swap_pages: int = 0
    num_states: int = 0
    """How many recurrent states there is room for. It is 0 for a model that has none, and else MIN_STATES or more."""
    num_swap_states: int = 0

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def reach(self, window: int | None, num_full_pages: int) -> int:
        """How many of that many full pages the tokens of the next page can see."""
        return num_full_pages if window is None else min(num_full_pages, self.pages_for(window - 1))

    def max_length(self, max_context: int) -> int:
        """The longest sequence that the cache can carry, with all of it to itself."""
        return bisect_right(range(1, max_context + 1), self.num_pages, key=self.pages_needed)

    def pages_needed(self, length: int) -> int:
        """The fewest pages, of all the groups together, that can carry a sequence of that length."""
        return sum(self.reach(window, self.pages_for(length) - 1) + 1 for window in self.windows)
