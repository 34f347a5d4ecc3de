"""The events that the driver reports for metrics. A server's `Metrics` records them."""

from shardstep.cluster.api.results import FinishReason


class Meter:
    """This base class ignores them. Calls about requests come from one thread at a time, and times are in seconds."""

    def note_start(self, queued: float, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        """A request is in its first step. This is not repeated when it is preempted or moved."""

    def note_first_token(self, elapsed: float) -> None:
        """A request has its first token, from any of its choices."""

    def note_token(self, gap: float | None) -> None:
        """A choice has a new token. `gap` is the time since its previous one, if it has one."""

    def note_end(self, reason: FinishReason, elapsed: float) -> None:
        """A request has ended. `reason` is that of the choice that ended last."""

    def note_step(self, num_prefilled: int, num_decoded: int) -> None:
        """A replica has run a step that computed at least one token."""
