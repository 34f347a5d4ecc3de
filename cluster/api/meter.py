"""What a pool tells whoever keeps its metrics."""

from shardstep.cluster.api.results import FinishReason


class Meter:
    """This base class keeps none. Calls about requests come from one thread at a time, and times are in seconds."""

    def note_start(self, queued: float, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        """Once a request, however often it is preempted or moved."""

    def note_first_token(self, elapsed: float) -> None:
        """Once a request."""

    def note_token(self, gap: float | None) -> None:
        """With the time since its choice's last one, if there was one."""

    def note_end(self, reason: FinishReason, elapsed: float) -> None:
        """Once a request, with the reason of the choice that ended last."""

    def note_step(self, num_prefilled: int, num_decoded: int) -> None:
        """For each step of any replica that computed a token."""
