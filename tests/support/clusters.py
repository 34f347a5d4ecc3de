"""infra/local-cluster for tests, and scripts that drive a Ray of their own."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from support.pools import free_port, plain_environment

ROOT = Path(__file__).parents[2]


def run_script(name, *arguments, **variables):
    """Runs a script of this folder, which must exit with 0, and returns the JSON on its last line."""
    program = [sys.executable, "-P", Path(__file__).with_name(name), *map(str, arguments)]
    output = subprocess.check_output(program, env=plain_environment(**variables), text=True, timeout=500)
    return json.loads(output.splitlines()[-1])


@contextmanager
def local_cluster(folder, *flags, **settings):
    """A line written to `nodes` adds a node. `settings` are variables for the cluster and for what joins it."""
    os.mkfifo(nodes := folder / "nodes")
    program = [sys.executable, "-P", ROOT / "infra/deploy/local_cluster.py", "--port", str(free_port()), *flags]
    environment = plain_environment(**settings)
    with (
        open(nodes, "r+b", buffering=0) as feed,
        subprocess.Popen(program, stdin=feed, stdout=subprocess.PIPE, text=True, env=environment) as process,
    ):
        try:
            exports = next(line for line in process.stdout if line.startswith("export"))
            variables = settings | dict(word.split("=", 1) for word in shlex.split(exports)[1:-1])

            def job(*arguments):
                command = [Path(sys.executable).with_name("ray"), "job", *map(str, arguments)]
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                return subprocess.run(command, env=plain_environment(**variables), text=True, check=False, **pipes)

            def run(name, *arguments):
                return run_script(name, *arguments, **variables)

            yield SimpleNamespace(job=job, run=run, nodes=nodes, pid=process.pid)
        finally:
            process.terminate()
