"""Two hosts on one machine: `two_hosts.py SCENE MODEL FOLDER`, as the first process of new namespaces.

This process is the near host. The far one has its own network, processes and /tmp, and a veth joins the two. Neither
has any other route, and what one reaches on loopback the other cannot. The findings go to FOLDER/found.json.
"""

import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil

from support.pools import PROCESSORS, wait_until

NEAR = "192.0.2.1"  # From the range that is set aside for examples.
ISOLATE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_numbers = count(2)


def shell(script, *prefix):
    subprocess.run([*prefix, "sh", "-ec", script], check=True, stdin=subprocess.DEVNULL)


def stand_in_for_dns(address, *enter):
    """Ray finds its own address by the route to a public DNS server. Here that address is the host itself."""
    shell(f"ip route add local 8.8.8.8 dev lo src {address}", *enter)


class FarHost:
    """Of the near host's /tmp it sees only `shared`, and the checkout if that lies there."""

    def __init__(self, shared):
        number = next(_numbers)
        self.address, self._wire = f"192.0.2.{number}", f"wire{number}"
        outside = psutil.Popen([*ISOLATE, "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
        outside.stdout.readline()
        (self._first,) = outside.children()
        self.enter = ["nsenter", "--target", str(self._first.pid), "--net", "--pid", "--mount"]
        shell(f"ip link add {self._wire} type veth peer name eth0 netns {self._first.pid}")
        shell(f"ip link set {self._wire} master switch up")
        shell(f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up", *self.enter)
        stand_in_for_dns(self.address, *self.enter)
        shell("mount --bind /tmp /mnt; mount -t tmpfs tmp /tmp", *self.enter)
        for path in (shared, Path(__file__).parents[2], Path(sys.prefix)):
            if path.is_relative_to("/tmp"):
                source, target = shlex.quote(str("/mnt" / path.relative_to("/tmp"))), shlex.quote(str(path))
                shell(f"mkdir -p {target}; mount --bind {source} {target}", *self.enter)

    def lose_power(self):
        """The wire goes first, so that no socket is seen to close."""
        shell(f"ip link delete {self._wire}")
        self._first.kill()


def lose_a_host(model, folder):
    """A group across both. The far host is lost in the middle of a stream, and another takes its place."""
    home = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(RAY_ADDRESS=f"{NEAR}:6379", RAY_AUTH_TOKEN=secrets.token_hex(16))
    start = "ray start --num-cpus 1 --object-store-memory 80000000 --node-ip-address"
    shell(f"HOME={home} {start} {NEAR} --head --include-dashboard false --temp-dir {home}")

    def add_host():
        host = FarHost(Path(model).parent)
        shell(f"{start} {host.address} --address {NEAR}:6379", *host.enter)
        return host

    import ray

    from shardstep import Pool, Sampling

    def addresses():
        of_node = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        return [of_node[worker.node] for worker in pool.status().workers]

    far, found = add_host(), {}
    slow = {"slow": {"seconds": 0.05}}
    sampling = Sampling(max_tokens=40, ignore_eos=True, seed=1, logprobs=0, processor_args=slow)
    with Pool(model, tp=2, cache_tokens=1024, logits_processors=PROCESSORS[1:2]) as pool:
        found["undisturbed"], found["before"] = vars(pool.submit("a", sampling).result().choices[0]), addresses()
        handle = pool.submit("a", sampling)
        next(iter(handle))
        far.lose_power()
        lost = time.monotonic()
        wait_until(lambda: pool.status().state == "recovering", 60)
        found["seconds_to_notice"] = time.monotonic() - lost
        add_host()
        found["disturbed"], found["after"] = vars(handle.result(240).choices[0]), addresses()
        found["seconds_to_finish"], found["restarts"] = time.monotonic() - lost, pool.status().restarts
    shell(f"rm -rf {home}")
    return found


def run_on_slurm(model, folder):
    """The Slurm script, with an `srun` that runs its command on the far host."""
    enter = shlex.join(FarHost(Path(model).parent).enter)
    (folder / "srun").write_text(f'#!/bin/sh\nwhile [ "$1" != ray ]; do shift; done\nexec {enter} "$@"\n')
    (folder / "srun").chmod(0o755)
    os.environ.update(SLURM_JOB_NUM_NODES="2", SLURM_CPUS_ON_NODE="1", SLURMD_NODENAME="near")
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    (folder / "in.txt").write_text("a\nb\n")
    flags = ["--model", model, "--tp", "2", "--cache-tokens", "1024", "--max-tokens", "8", "--logprobs", "0"]
    script = Path(__file__).parents[2] / "infra/deploy/slurm.sbatch"
    subprocess.run([script, "shardstep", "batch", "in.txt", "out.jsonl", *flags], cwd=folder, check=True)
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


if __name__ == "__main__":
    assert os.getpid() == 1, "This changes the network, so it must run in namespaces of its own."
    scene, model, folder = sys.argv[1:]
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled")
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell(f"ip link set lo up; ip link add switch type bridge; ip address add {NEAR}/24 dev switch")
    shell("ip link set switch address 02:00:00:00:00:01 up")  # Else it would change with the wires.
    stand_in_for_dns(NEAR)
    Path(folder, "found.json").write_text(json.dumps(globals()[scene](model, Path(folder))))
