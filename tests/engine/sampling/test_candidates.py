"""Sampling from split logits gives what sampling from whole ones does."""

from itertools import pairwise

import pytest
import torch

from shardstep.engine.core.messages import NO_TOKEN
from shardstep.engine.kernels.interface import Draw, SamplerBuffers
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.kernels.plain.kernels import PlainKernels
from shardstep.engine.kernels.triton.kernels import TritonKernels
from shardstep.engine.sampling.candidates import CandidateSampler
from shardstep.engine.sampling.sampler import PICK_SIZE, read_samples
from shardstep.engine.system.device import CPU
from shardstep.worker.backend import load_native_library
from support.collectives import on_each_rank, recordable
from support.gpu import DEVICE, record

VOCABULARY = [range(*ends) for ends in pairwise((0, 112, 208, 301))]
KINDS = [
    Draw(),
    Draw(top_p=0.5, num_alternatives=20),
    Draw(1.0, num_alternatives=0),
    Draw(0.01, num_alternatives=3),
    Draw(2.5, top_k=301),
    Draw(0.8, top_k=64, num_alternatives=2),
    Draw(1.3, top_k=20, top_p=0.7, min_p=0.02, num_alternatives=0),
    *(Draw(given_id=given, num_alternatives=1) for given in (0, 111, 112, 300)),
]


def make_buffers(logits, draws, ranks):
    picks = logits.new_zeros(len(logits), PICK_SIZE, dtype=torch.int32)
    return SamplerBuffers(logits, logits, logits.new_tensor(draws).double(), picks.new_tensor(ranks), picks)


@pytest.mark.parametrize("backend", ["native", pytest.param("triton", marks=pytest.mark.gpu)])
def test_tokens_and_logprobs_are_those_of_whole_logits(backend):
    generator, kinds = torch.Generator().manual_seed(0), KINDS * (12 if backend == "native" else 1)
    draws = [kind._replace(uniform=float(torch.rand(1, generator=generator))) for kind in [*kinds, Draw(), Draw(1.0)]]
    logits = 2 * torch.randn(len(draws), 301, generator=generator)
    logits[-2, 250], logits[-1, 3] = torch.nan, torch.inf
    whole = make_buffers(logits, draws, [0] * len(draws))
    PlainKernels("float32").sample(whole, 0)(len(draws))

    device = DEVICE if backend == "triton" else CPU

    def work(group):
        own, ranks = VOCABULARY[group.rank], [row % 3 for row in range(len(draws))]
        buffers = make_buffers(torch.zeros(len(draws), len(own), device=device), draws, ranks)
        if backend == "native":
            sampler = CandidateSampler(buffers, VOCABULARY, NativeKernels(load_native_library()[0], "float32"), group)
            run = lambda: sampler(len(draws))  # noqa: E731
        else:
            sampler = CandidateSampler(buffers, VOCABULARY, TritonKernels("float32", device), recordable(group))
            run = record(lambda: sampler(len(draws)))
        assert all(map(sampler.can_sample, draws))
        needing_all = [Draw(1.0, top_p=0.9), Draw(1.0, min_p=0.1), Draw(1.0, top_k=65), Draw(is_adjusted=True)]
        assert not any(map(sampler.can_sample, needing_all))
        buffers.logits[:] = logits[:, own.start : own.stop]
        run()
        return read_samples(buffers.picks.cpu().numpy(), draws, {})

    expected, (found, *others) = read_samples(whole.picks.numpy(), draws, {}), on_each_rank(3, work, device=device)
    assert others == [found] * 2
    assert [sample.token_id for sample in found] == [sample.token_id for sample in expected]
    assert [sample.token_id for sample in found[-2:]] == [NO_TOKEN] * 2
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert dict(ours.alternatives) == pytest.approx(dict(theirs.alternatives), abs=1e-5)
