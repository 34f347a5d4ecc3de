import os
import signal
from functools import cache

import pytest
import torch

# Ray and gRPC are imported only by the fixtures that need them, since infra/gpu-check runs without either.
for name in list(os.environ):
    if name.startswith("SHARDSTEP_") or name == "RAY_ADDRESS":
        del os.environ[name]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
os.environ["SHARDSTEP_DEVICE"] = "cpu"  # Also on a machine with GPUs.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From the name of one of `FAMILIES` to the folder of its model."""
    from support import models

    @cache
    def folder(name):
        model_type, changes = models.FAMILIES[name]
        return models.save(models.make_model(model_type, **changes), tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture(scope="session")
def ray_runtime():
    """Keeps one embedded Ray for all the pools of this process."""
    from shardstep.cluster.launch.ray.runtime import Runtime

    runtime = Runtime.acquire(None)
    runtime.connect()
    yield runtime
    runtime.release()


@pytest.fixture(scope="session")
def pool(ray_runtime, tiny):
    from shardstep import Pool
    from support.pools import PROCESSORS

    options = {"tp": 2, "cache_tokens": 2048, "page_size": 4, "logits_processors": PROCESSORS}
    with Pool(tiny("llama"), **options) as shared:
        yield shared
        assert shared.status().state == "serving"


@pytest.fixture(scope="session")
def service(pool):
    from support.pools import serving

    with serving(pool) as running:
        yield running


@pytest.fixture(scope="session")
def server(service):
    return service.address


@pytest.fixture(scope="session")
def http(service):
    import httpx2

    with httpx2.Client(base_url=service.http_url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(params=["pool", "client"])
def frontend(request, pool, server):
    """The shared pool, directly and over gRPC. No test may leave anything of its own in it."""
    from shardstep import Client
    from support.pools import is_empty, wait_until

    with Client(server) as client:
        yield pool if request.param == "pool" else client
    wait_until(lambda: is_empty(pool))
