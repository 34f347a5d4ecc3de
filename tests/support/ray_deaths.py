"""Kills Ray under open streams, and prints what came of it.

`ray_deaths.py MODEL embedded VICTIM...` kills each of these processes of its own embedded Ray in turn.
`ray_deaths.py MODEL joined PID` kills the GCS of the infra/local-cluster that has this pid.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from shardstep import Pool, Sampling, Unavailable
from support.pools import PROCESSORS, wait_until

OPTIONS = {"cache_tokens": 1024, "logits_processors": PROCESSORS[1:2]}
PROGRAMS = {"raylet": "raylet", "gcs": "gcs_server", "head": "shardstep.cluster.launch.ray.head", "agent": "agent.py"}


def find(victim, ancestor=None):
    for process in psutil.Process(ancestor).children(recursive=True):
        with suppress(psutil.Error):
            words = [Path(word).name for word in process.cmdline()[:4] if not word.startswith("--")]
            if PROGRAMS[victim] in words or (victim == "agent" and "ray::RuntimeEnvAgent" in words):
                return process
    raise LookupError(victim)


def living(processes):
    return [process.pid for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


def stream(pool, seconds_a_token):
    slow = {"slow": {"seconds": seconds_a_token}}
    handle = pool.submit("a", Sampling(max_tokens=60, ignore_eos=True, seed=1, logprobs=0, processor_args=slow))
    next(iter(handle))
    return handle


def outlive_ray_timeout():
    time.sleep(2 * int(os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"]))  # noqa: SIM112


def embedded(model, *victims):
    found = {}
    with Pool(model, replicas=2, **OPTIONS) as pool:
        expected = stream(pool, 0).result().choices
        for victim in victims:
            wait_until(lambda: len(pool.status().workers) == 2, 120)
            old, handles = psutil.Process().children(recursive=True), [stream(pool, 0.05) for _ in range(2)]
            if victim == "gcs during a restart":  # The pool is then inside a call that never returns.
                (gcs := find("gcs")).suspend()
                for worker in pool.status().workers:
                    psutil.Process(worker.pid).kill()
                wait_until(lambda: pool.status().state == "recovering")
                time.sleep(1)
                gcs.kill()
            else:
                find(victim).kill()
            agree = [handle.result(timeout=120).choices == expected for handle in handles]
            found[victim] = {"agree": agree, "state": pool.status().state, "old processes": living(old)}
        find("gcs").kill()
    with Pool(model, max_restarts=0, **OPTIONS) as pool:
        handle = stream(pool, 1)
        find("head").kill()
        found["without restarts"] = handle.result(timeout=30).error.code
        outlive_ray_timeout()
        with Pool(model, **OPTIONS) as second:
            found["new pool agrees"] = stream(second, 0).result().choices == expected
            find("gcs").suspend()  # Closing must not wait for it.
    found["left"] = [living(psutil.Process().children(recursive=True)), [*Path(tempfile.gettempdir()).glob("ray-*")]]
    return found


def joined(model, cluster_pid):
    with Pool(model, **OPTIONS) as pool:
        handle = stream(pool, 5)
        find("gcs", int(cluster_pid)).kill()
        found = {"code": handle.result(timeout=120).error.code, "state": pool.status().state}
        try:
            pool.submit("a")
        except Unavailable as error:
            found["refusal"] = str(error)
        outlive_ray_timeout()
    return found


if __name__ == "__main__":
    model, kind, *rest = sys.argv[1:]
    print(json.dumps({"embedded": embedded, "joined": joined}[kind](model, *rest), default=str))
