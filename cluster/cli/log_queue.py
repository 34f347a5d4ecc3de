"""Writing a server's log on a thread of its own, so that a full pipe or a stalled terminal cannot stop the server."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_MAX_LINES = 10_000
_EXIT_SECONDS = 2.0


class QueuedStream:
    """The stream of one logging handler. Lines that find the queue full are dropped, and a later line says how many."""

    def __init__(self, descriptor: int, describe_loss: Callable[[int], str]) -> None:
        self._descriptor, self._describe_loss = descriptor, describe_loss
        self._lines: queue.Queue[str] = queue.Queue(_MAX_LINES)
        self._num_dropped = 0
        threading.Thread(target=self._write_lines, name="shardstep-log", daemon=True).start()
        atexit.register(self.wait, _EXIT_SECONDS)

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait((self._describe_loss(self._num_dropped) if self._num_dropped else "") + line)
            self._num_dropped = 0
        except queue.Full:
            self._num_dropped += 1

    def wait(self, seconds: float) -> None:
        """Returns when every line has been written, or after that long."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, seconds)

    def _write_lines(self) -> None:
        """It does not use `sys.stderr`, whose lock Python must be able to take as it exits."""
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            with suppress(OSError):  # The reader has gone.
                while data:
                    data = data[os.write(self._descriptor, data) :]
            self._lines.task_done()
