import os
import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest

from shardstep.engine.system.host import usable_cores

CORES = sorted(os.sched_getaffinity(0))[:2]
# Under a name of its own, so that ranks elsewhere on this host change nothing.
RANK = """
import os, sys, threading
from shardstep.worker import cores
cores._CLAIM_NAME, count, *allowed = sys.argv[1:]
os.sched_setaffinity(0, map(int, allowed))
(earlier := threading.Thread(target=sys.stdin.read)).start()
cores.claim_cores(int(count))
print(*sorted(os.sched_getaffinity(0) | os.sched_getaffinity(earlier.native_id)), flush=True)
"""


@pytest.mark.skipif(not 2 <= len(os.sched_getaffinity(0)) <= usable_cores(), reason="needs two cores and no quota")
def test_a_core_has_one_rank_until_that_rank_ends():
    name = secrets.token_hex(8)
    with ExitStack() as ranks:

        def start(count):
            command = [sys.executable, "-P", "-c", RANK, name, *map(str, [count, *CORES])]
            rank = ranks.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            return rank, [int(core) for core in rank.stdout.readline().split()]

        first, cores = start(1)
        assert cores == CORES[:1]
        assert start(2)[1] == CORES  # Too few are left, so it claims none.
        assert start(1)[1] == CORES[1:]
        first.kill()
        first.wait()
        assert start(1)[1] == CORES[:1]
