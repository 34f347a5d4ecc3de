"""Starting and stopping an embedded Ray, from the driver's side. head.py is the program that holds it."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.launch.environment import nccl_settings
from shardstep.cluster.launch.processes import end_processes, session_members

_MAX_TEMP_PATH = 24  # Ray puts Unix sockets some 65 characters below it, and their paths end at 107.
_EXIT_SECONDS = 30.0
_STARTING_EXIT_SECONDS = 2.0  # A head can hang inside the start of a Ray whose processes it has just killed.


class EmbeddedRay:
    """The constructor returns at once, and Ray starts in the background."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        parent, self._exit_seconds = tempfile.gettempdir(), _STARTING_EXIT_SECONDS
        self._folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= _MAX_TEMP_PATH else "/tmp")
        # The ranks must find the same modules as this process: ours, and any logits processors.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        left_out = {"RAY_ADDRESS", *nccl_settings()}  # Each pool sends its ranks the settings of its own time.
        inherited = {name: value for name, value in os.environ.items() if name not in left_out}
        self._head = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.head", self._folder],
            env={**inherited, **variables, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the driver to handle.
        )

    def await_address(self) -> str:
        for line in self._head.stdout or ():
            kind, _, rest = line.strip().partition(" ")
            if kind == "address":
                self._exit_seconds = _EXIT_SECONDS
                return rest
            if kind == "error":
                raise ShardstepError(f"The embedded Ray did not start: {rest}")
        raise ShardstepError(f"The embedded Ray ended with code {self._head.wait()} as it started.")

    def stop(self) -> None:
        """Returns when its processes and its folder have gone."""
        head = self._head
        assert head.stdin and head.stdout
        with suppress(BrokenPipeError, ValueError), head.stdin:
            head.stdin.write("\n")  # A byte as well as the end of input: a fork of this process may hold the pipe open.
        with suppress(subprocess.TimeoutExpired):
            head.wait(self._exit_seconds)
        # A head that was killed or is stopped has not cleaned up, and one that was starting Ray may have missed a part.
        end_processes(session_members(head.pid), _EXIT_SECONDS)
        head.wait()
        head.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)
