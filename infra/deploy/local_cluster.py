"""A Ray head and some nodes, on loopback, until Ctrl-C. Enter adds a node."""

import argparse
import ctypes
import os
import secrets
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from shardstep.cluster.launch.ray.head import PR_SET_CHILD_SUBREAPER, end_descendants
from shardstep.cluster.launch.ray.internals import (
    LOOPBACK_ONLY,
    OBJECT_STORE_BYTES,
    QUIET_CLUSTER,
    pass_for_minimal_install,
    use_private_home,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="infra/local-cluster", description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="beside the head, which has no CPUs (default: 2)")
    parser.add_argument("--cpus", type=int, default=2, help="that each node declares (default: 2)")
    parser.add_argument("--port", type=int, default=8265, help="for jobs and the dashboard (default: 8265)")
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        try:
            _serve(arguments, home)
        except KeyboardInterrupt:
            pass
        finally:
            end_descendants()
    os._exit(0)  # Ray's exit hooks would wait for the processes that have gone.


def _serve(arguments: argparse.Namespace, home: str) -> None:
    shared = LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # Jobs keep the user's caches.
    use_private_home(Path(home))
    os.environ.pop("RAY_ADDRESS", None)
    programs = os.path.dirname(sys.executable)
    os.environ.update(shared, RAY_TMPDIR=home, PATH=f"{programs}:{os.environ['PATH']}")
    from ray.cluster_utils import Cluster

    cluster, small = Cluster(), {"object_store_memory": OBJECT_STORE_BYTES, "dashboard_agent_listen_port": 0}
    cluster.add_node(
        num_cpus=0, include_dashboard=True, dashboard_port=arguments.port, _system_config=dict(QUIET_CLUSTER), **small
    )
    pass_for_minimal_install()  # Only the head runs jobs, so the others' agents can be minimal.

    def add_node() -> None:
        node = cluster.add_node(num_cpus=arguments.cpus, **small)
        pid = node.all_processes["raylet"][0].process.pid
        print(f"# Node {node.node_id} is lost with: kill -9 {pid}", flush=True)

    for _ in range(arguments.nodes):
        add_node()
    variables = shared | {
        "RAY_ADDRESS": cluster.address,
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{arguments.port}",
    }
    print("# In another shell:")
    print(
        "export",
        *(f"{name}={value}" for name, value in variables.items()),
        f"PATH={shlex.quote(programs)}:$PATH",
        flush=True,
    )
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.default_int_handler)
    for _ in sys.stdin:
        add_node()
    signal.pause()


if __name__ == "__main__":
    main()
