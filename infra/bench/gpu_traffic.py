"""Count the collectives of a step and their bytes, for the table in docs/gpu.md. It needs no GPU and no weights.

The real decoder, sampler and collectives run their ops on meta tensors. Only the kernels and the transport are left
out. Bytes are those that one rank sends in a ring, which is the least that any algorithm sends between two GPUs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from gpu_workload import SIZES, llama
from shardstep.cluster.models.families import FAMILIES
from shardstep.engine.cache.paged import PagedCache, lay_out_page
from shardstep.engine.collectives.distributed import Distributed
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.kernels.interface import Batch, Draw, Op, Sequences
from shardstep.engine.kernels.program import Program
from shardstep.engine.model.decoder import Decoder
from shardstep.engine.model.layer_weights import AttentionWeights, LayerWeights, MlpWeights, Weights
from shardstep.engine.sampling.sampler import LogitsBatch, LogitsRow, Sampler, SamplerInputs
from shardstep.engine.spec.layers import Attention
from shardstep.engine.spec.matrices import RankMatrices
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.sharding import Sharding

_META = torch.device("meta")
_SHAPES = {"8B": SIZES["8b"].config, "70B": llama(128256, 8192, 28672, 80, 64, 8)}
_STEPS = {"1 decode": (1, 1), "128 decodes": (128, 128), "Prompt of 8,192": (8192, 1)}  # Tokens, and rows of logits.


class CountedCollectives(Distributed):
    """Rank 0 of a group that is never formed."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self._device, self._dtype = 0, size, _META, torch.bfloat16
        self._reducers, self._send_buffers = [], {}
        self.sent: list[float] = []

    def _sum(self, x: Tensor) -> None:
        self.sent.append(2 * x.nbytes * (self.size - 1) / self.size)

    def _all_gather(self, out: Tensor, own: Tensor) -> None:
        self.sent.append(own.nbytes * (self.size - 1))


class IdleKernels:
    """They have the dtypes of the Triton kernels in bfloat16, and their ops do nothing."""

    device, operand_dtype = _META, torch.bfloat16

    def page_bytes(self, *_: object) -> int:
        return 1

    def __getattr__(self, kernel: str) -> Callable[..., Op]:
        return lambda *_, **__: lambda rows: None


def count_step(spec: ModelSpec, tp: int, is_exact: bool, num_tokens: int, num_sampled: int) -> list[float]:
    """The bytes that a rank sends in each collective of one step with greedy sampling."""
    absent: Any = None
    kernels: Any = IdleKernels()
    sharding = Sharding(spec, tp, not is_exact)
    mixer = spec.layers[0].mixer  # These shapes divide evenly, so every layer has the same share.
    assert isinstance(mixer, Attention)
    attention = AttentionWeights([(RankMatrices(sharding, 0).qkv(0, mixer).width, absent)])
    layer = LayerWeights(absent, attention, absent, None, absent, MlpWeights(absent, absent))
    weights = Weights(sharding, absent, None, [layer] * len(spec.layers), absent, absent)
    collectives = CountedCollectives(tp)
    decoder = Decoder(weights, kernels, collectives, num_tokens, is_exact)
    cache = PagedCache(lay_out_page(decoder.layers, kernels, 1), CacheShape(1, (None,), 1), _META)
    ids = torch.empty(num_tokens, dtype=torch.int32, device=_META)
    batch = Batch(ids, ids, ids[None], ids, ids, Sequences(ids, ids, num_tokens, False))
    draws = torch.empty(num_sampled, len(Draw._fields), dtype=torch.float64, device=_META)
    inputs = SamplerInputs(ids, ids[:num_sampled], draws, ids[:num_sampled])
    sampler = Sampler(decoder.vocabulary, inputs, kernels, collectives, None, uses_candidates=not is_exact)
    Program(decoder.body(batch, cache))(num_tokens)
    Program([*decoder.head(inputs.indices, sampler.own_logits), *sampler.after_head])(num_sampled)
    segment: Any = SimpleNamespace(rule=SamplingRule())
    wanted = [LogitsRow(segment, 0, None)] * num_sampled
    sampler.sample(wanted, LogitsBatch([0] * num_sampled, [Draw()] * num_sampled, [0] * num_sampled))
    return collectives.sent


def make_table() -> str:
    lines = [["Shape", "`tp`", "Split", "Collectives", *_STEPS], ["---"] * (4 + len(_STEPS))]
    for name, sizes in _SHAPES.items():
        spec = FAMILIES["llama"](transformers.LlamaConfig(**sizes))
        for tp, is_exact in ((2, False), (2, True), (8, False), (8, True)):
            steps = [count_step(spec, tp, is_exact, *step) for step in _STEPS.values()]
            megabytes = [f"{sum(sent) / 1e6:,.{2 if sum(sent) < 1e7 else 0}f}" for sent in steps]
            lines.append([name, str(tp), "Columns" if is_exact else "Rows", str(len(steps[0])), *megabytes])
    return "\n".join(f"| {' | '.join(cells)} |".replace(" --- ", "---") for cells in lines)


if __name__ == "__main__":
    print(make_table())
