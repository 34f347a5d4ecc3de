"""Places groups on a Ray cluster that only declares GPUs, and prints what came of it: `gpu_cluster.py MODEL`."""

import json
import os
import sys
from threading import Event

import ray
from ray.cluster_utils import Cluster

from shardstep import Pool, ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.launch.ray.demand import Demand, choose_demand
from shardstep.cluster.launch.ray.launcher import RayLauncher
from shardstep.cluster.launch.ray.runtime import Runtime
from shardstep.cluster.launch.watchdog import Timeouts
from shardstep.worker.config import GroupConfig


def add_node(cluster, visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    node = cluster.add_node(num_cpus=4, num_gpus=len(visible.split(",")), object_store_memory=80 << 20)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    return node.node_id


def place_group(tp):
    """Each rank's node, the GPUs it sees, the one it will take of those, and the one Ray gave it."""
    runtime = Runtime.acquire(None)
    launcher = RayLauncher(runtime, Demand(tp, 1, on_gpus=True, is_embedded=False), 60, Event())
    launcher.reserve(lambda: False, lambda: None)
    group = launcher.new_group(GroupConfig(None, (), "float32", tp, "auto", None, None, None))
    group.start(Timeouts(60, 60))
    group._assign_ranks()

    def look(actor):
        return os.environ["CUDA_VISIBLE_DEVICES"].split(","), actor._placement.gpu

    views = ray.get([actor.__ray_call__.remote(look) for actor in group._actors])
    # As if they were on other hosts, where only a task can end them.
    processes = [place.process for place in group.locations]
    type(processes[0]).is_within_reach = property(lambda _: False)
    group.remove()
    launcher.release()
    runtime.release()
    assert not any(process.exists for process in processes)
    return [[place.node, *view, place.gpu] for place, view in zip(group.locations, views, strict=True)]


def takes_gpus(device):
    return choose_demand(Options(device=device), is_embedded=False).on_gpus


def refusal(model, **options):
    try:
        Pool(model, **options).close()
    except ShardstepError as error:
        return str(error)


if __name__ == "__main__":
    head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 80 << 20}
    cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
    try:
        found = {"auto_without": takes_gpus("auto"), "large": add_node(cluster, "4,6,7")}
        found |= {"auto_with": takes_gpus("auto"), "cpu_with": takes_gpus("cpu")}
        found["packed"] = place_group(2)
        found["small"] = add_node(cluster, "2")
        found["spanning"] = place_group(4)
        found["too_many"] = refusal(sys.argv[1], device="auto", tp=5, placement_timeout=1)
        found["no_real_gpu"] = refusal(sys.argv[1], device="auto")
        print(json.dumps(found))
    finally:
        ray.shutdown()
        cluster.shutdown()
