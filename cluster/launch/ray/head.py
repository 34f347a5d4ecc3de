"""The program that holds an embedded Ray: `python -m shardstep.cluster.launch.ray.head FOLDER`.

It prints Ray's address, and at the first byte or the end of its input it kills all that it has started. The end comes
even if the driver is killed, whereas a Ray started inside the driver leaves agents behind for a minute. A process of
its own also spares the driver the private HOME, and starts while the driver loads the tokeniser.

It does the same when the GCS or the raylet dies, so that the driver never faces half a Ray.
"""

import ctypes
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from shardstep.cluster.launch.ray.fork_server import start_fork_server
from shardstep.cluster.launch.ray.internals import VITAL_PROGRAMS, start_local_ray, use_private_home

PR_SET_CHILD_SUBREAPER = 36


def main(folder: Path) -> NoReturn:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    try:
        use_private_home(folder)
        import ray  # noqa: F401  # Before the fork, so that it is imported only once.

        start_fork_server(server := folder / "workers")
        threading.Thread(target=_end_with_driver, args=(folder,), daemon=True).start()
        address = start_local_ray(folder, [str(Path(__file__).with_name("fork_client.py")), str(server)])
        vital = {process.pid for process in _children_running(VITAL_PROGRAMS)}
        if len(vital) < len(VITAL_PROGRAMS):
            raise RuntimeError("Its GCS or its raylet has died.")
        print("address", address, flush=True)
        while os.wait()[0] not in vital:
            pass
    except Exception as error:
        print("error", *f"{type(error).__name__}: {error}".split(), flush=True)
    finally:
        _end(folder)


def _children_running(programs: Sequence[str]) -> Iterator[psutil.Process]:
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if any(Path(argument).name in programs for argument in process.cmdline()):
                yield process


def _end_with_driver(folder: Path) -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    _end(folder)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _end(folder: Path) -> NoReturn:
    end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
