"""Tests that measure what Python allocates, each in a process of its own.

tracemalloc counts every thread's allocations, such as Ray's and gRPC's. Before Python 3.12.9, stopping it while one of
those threads allocates also crashes the process.
"""

import functools
import os
import runpy
import subprocess
import sys
import tracemalloc  # noqa: TID251
from contextlib import contextmanager
from types import SimpleNamespace

_is_own_process = False


def in_own_process(test):
    """For a test that takes no fixture. It keeps the working folder."""

    @functools.wraps(test)
    def run():
        code = "import sys, support.memory; support.memory.run_test(*sys.argv[1:])"
        command = [sys.executable, "-c", code, test.__code__.co_filename, test.__name__]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)

    return run


def run_test(path, name):
    global _is_own_process
    _is_own_process = True
    runpy.run_path(path)[name].__wrapped__()


@contextmanager
def traced():
    """After the block, `held` is the bytes that it left allocated, and `peak` the most that it ever had."""
    assert _is_own_process, "Decorate the test with in_own_process."
    usage = SimpleNamespace()
    tracemalloc.start()
    yield usage
    usage.held, usage.peak = tracemalloc.get_traced_memory()
