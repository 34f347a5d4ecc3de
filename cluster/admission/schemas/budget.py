"""How much work one schema may take."""

import math
import time


class Budget:
    """Steps are counted alike on any host, so a caller may go on with less once they run out. Time is not, so running
    out of it must end in a refusal. A step takes about ten microseconds.
    """

    def __init__(self, max_steps: float = math.inf, deadline: float = math.inf) -> None:
        """`deadline` is on the clock of this thread's CPU time."""
        self._max_steps, self._deadline = max_steps, deadline
        self.num_steps = 0

    def spend(self, num_steps: int = 1) -> None:
        """Raises `ValueError` past the last step, and `TimeoutError` past the deadline."""
        self.num_steps += num_steps
        if self.num_steps > self._max_steps:
            raise ValueError("it is too costly: it has too many alternatives to resolve.")
        if time.thread_time() > self._deadline:
            raise TimeoutError
