"""A process that imports torch once, and forks each worker of an embedded Ray. fork_client.py asks it for one.

Its imports overlap with Ray's own start. After them, a rank or its replacement starts in a fraction of a second, and
the ranks share the memory of their modules. The server has no threads and touches no GPU, which makes it safe to fork.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shardstep.cluster.launch.imports import import_rank_modules
from shardstep.cluster.launch.ray.internals import import_worker_modules, reread_settings


def start_fork_server(address: Path) -> None:
    """Call it before this process has a second thread. Clients that come while it still imports wait their turn."""
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        if os.fork():
            return
        try:
            _serve(listener)
        finally:
            os._exit(1)


def _serve(listener: socket.socket) -> NoReturn:
    for descriptor in (0, 1):  # These are the driver's pipes to the head.
        os.dup2(2, descriptor)
    import_rank_modules()
    import_worker_modules()
    gc.freeze()  # A collection in a worker would otherwise write to every shared page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    while True:
        with listener.accept()[0] as client, suppress(OSError):  # A client that gets no worker becomes one itself.
            if not os.fork():
                listener.close()
                _become_worker(client)


def _become_worker(client: socket.socket) -> NoReturn:
    """Runs the client's script, with its arguments, environment, directory and output."""
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)  # Ray may end a worker's whole process group.
        for target, descriptor in enumerate(socket.recv_fds(client, 1, 2)[1], 1):
            os.dup2(descriptor, target)
            os.close(descriptor)
        with client.makefile("rb") as lines:
            sys.argv, environment, directory = json.loads(lines.readline())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        reread_settings()
        gc.enable()
        client.sendall(b"+")
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit:
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
