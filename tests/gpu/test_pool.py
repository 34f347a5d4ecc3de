"""The GPU path through Ray."""

import os
import signal

import pytest

from shardstep import Sampling
from support.gpu import HAS_GPU, needs_gpu
from support.models import reference_greedy

pytestmark = pytest.mark.gpu


@pytest.mark.slow
def test_a_pool_serves_through_the_triton_kernels(tiny):
    pytest.importorskip("ray")
    from shardstep import Pool

    options = {"device": "auto", "swap_gib": 0.1, "memory_fraction": 0.01} if HAS_GPU else {"attention": "triton"}
    with Pool(tiny("llama"), **options) as pool:
        result = pool.submit([1, 2, 3], Sampling(temperature=0, max_tokens=4, ignore_eos=True)).result()
        (worker,) = pool.status().workers
    assert result.choices[0].token_ids == reference_greedy(tiny("llama"), [1, 2, 3], 4)
    assert worker.device == ("cuda:0" if HAS_GPU else "cpu") and worker.kernels.startswith("triton")


@needs_gpu
def test_an_exact_stream_outlives_its_gpu_rank(tiny):
    pytest.importorskip("ray")
    from shardstep import Pool

    sampling = Sampling(
        max_tokens=200, ignore_eos=True, seed=1, logprobs=0, n=2, processor_args={"slow": {"seconds": 0.002}}
    )
    options = {"device": "cuda", "exact": True, "cache_tokens": 1024, "logits_processors": "support.processors:slow"}
    with Pool(tiny("llama"), dtype="bfloat16", **options) as pool:
        undisturbed, handle = pool.submit("a", sampling).result(), pool.submit("a", sampling)
        next(iter(handle))
        os.kill(pool.status().workers[0].pid, signal.SIGKILL)
        assert handle.result().choices == undisturbed.choices
        assert pool.status().restarts == 1 and pool.status().exact
