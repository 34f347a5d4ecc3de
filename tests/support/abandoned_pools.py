"""Opens pools in Ray actors that end without closing them: `abandoned_pools.py MODEL NODES ENDING...`.

It prints what the cluster is left with. NODES is the input of infra/local-cluster, where a line adds a node.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ray.util.state import list_actors

from shardstep import Pool
from support.pools import greedy, wait_until

model, nodes, *endings = sys.argv[1:]


@ray.remote(num_cpus=0)
class Predictor:
    def __init__(self):
        self.pool = Pool(model, cache_tokens=256, cpus_per_rank=1)

    def answer(self):
        """Returns the pids of this actor and of the rank."""
        assert self.pool.submit("a", greedy(2)).result().error is None
        return os.getpid(), self.pool.status().workers[0].pid

    def exit(self):
        ray.actor.exit_actor()


def groups():
    return {name: group["state"] for name, group in ray.util.placement_group_table().items() if name not in earlier}


def left(rank):
    actors = list_actors(filters=[("job_id", "=", ray.get_runtime_context().get_job_id())])
    return {
        "groups": sorted(set(groups().values())),
        "actors": sorted({actor.state for actor in actors}),
        "rank lives": psutil.pid_exists(rank) and psutil.Process(rank).status() != psutil.STATUS_ZOMBIE,
    }


def live_nodes():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def on_new_node():
    before = live_nodes()
    Path(nodes).write_text("\n")
    wait_until(lambda: live_nodes() - before, 120)
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(*(live_nodes() - before), soft=False)}


ray.init(log_to_driver=False)
found = {}
for ending in endings:
    earlier = set(ray.util.placement_group_table())
    predictor = Predictor.options(**on_new_node() if ending == "node lost" else {}).remote()
    owner, rank = ray.get(predictor.answer.remote())
    if ending == "dropped":  # As Ray Data ends its actors.
        before = groups()
        os.kill(rank, signal.SIGKILL)
        owner, rank = ray.get(predictor.answer.remote())
        found["rank killed"] = [before, groups()]
        del predictor
    elif ending == "killed":
        os.kill(owner, signal.SIGKILL)
    elif ending == "exited":
        predictor.exit.remote()
    else:
        raylet = psutil.Process(owner).parent()
        for process in [raylet, *raylet.children(recursive=True)]:
            process.kill()
    with suppress(AssertionError):
        wait_until(lambda rank=rank: list(left(rank).values()) == [["REMOVED"], ["DEAD"], False], 60)
    found[ending] = left(rank)
print(json.dumps(found))
