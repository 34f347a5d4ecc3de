"""A user's script for `ray job submit` on two nodes of two CPUs: `cluster_job.py MODEL REPORT NODES`.

NODES is the input of infra/local-cluster, where a line adds a node.
"""

import json
import sys
import time
from pathlib import Path

import psutil
import ray

from shardstep import Pool, Sampling
from support.pools import PROCESSORS, wait_until

model, report, nodes = sys.argv[1:]
OPTIONS = {"cache_tokens": 1024, "logits_processors": PROCESSORS[1:2]}
STEADY = Sampling(max_tokens=40, ignore_eos=True, seed=1, logprobs=0, processor_args={"slow": {"seconds": 0.02}})


def nodes_of(pool):
    return [worker.node for worker in pool.status().workers]


def kill_node(pid):
    """With every process on it, as when its host goes down."""
    raylet = next(parent for parent in psutil.Process(pid).parents() if parent.name() == "raylet")
    for process in [raylet, *raylet.children(recursive=True)]:
        process.kill()


found = {}
with Pool(model, tp=3, **OPTIONS) as wide, Pool(model, replicas=2, **OPTIONS) as beside:
    expected = wide.submit("a", STEADY).result().choices
    found["spanning"], found["beside"] = nodes_of(wide), nodes_of(beside)
    found["beside_agrees"] = beside.submit("a", STEADY).result().choices == expected

with Pool(model, tp=2, replicas=2, **OPTIONS) as pool:
    wait_until(lambda: len(nodes_of(pool)) == 4, 60)
    found["packed"] = nodes_of(pool)
    handles = [pool.submit("a", STEADY) for _ in range(2)]
    for handle in handles:
        next(iter(handle))
    kill_node(pool.status().workers[2].pid)
    found["streams_agree"] = [handle.result().choices == expected for handle in handles]
    found["after_loss"] = [pool.status().state, nodes_of(pool)]
    Path(nodes).write_text("\n")
    wait_until(lambda: len(nodes_of(pool)) == 4, 120)
    found["rebuilt"] = nodes_of(pool)
    found["rebuilt_agrees"] = [result.choices == expected for result in pool.generate(["a"] * 2, STEADY)]

ray.init()
deadline = time.monotonic() + 30
while ray.available_resources().get("CPU") != 4 and time.monotonic() < deadline:
    time.sleep(0.1)
found["left"] = [
    ray.available_resources().get("CPU"),
    {each["state"] for each in ray.util.placement_group_table().values()},
]
Path(report).write_text(json.dumps(found, default=list))
