"""The GPU path through Ray."""

import pytest

from shardstep import Sampling
from support.gpu import HAS_GPU
from support.models import reference_greedy

pytestmark = pytest.mark.gpu


def test_a_pool_serves_through_the_triton_kernels(tiny):
    pytest.importorskip("ray")
    from shardstep import Pool

    options = {"device": "auto", "swap_gib": 0.1, "memory_fraction": 0.01} if HAS_GPU else {"attention": "triton"}
    with Pool(tiny("llama"), **options) as pool:
        result = pool.submit([1, 2, 3], Sampling(temperature=0, max_tokens=4, ignore_eos=True)).result()
        (worker,) = pool.status().workers
    assert result.choices[0].token_ids == reference_greedy(tiny("llama"), [1, 2, 3], 4)
    assert worker.device == ("cuda:0" if HAS_GPU else "cpu") and worker.kernels.startswith("triton")
