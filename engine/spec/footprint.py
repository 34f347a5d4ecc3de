"""What each rank would hold, estimated from a spec before anything has loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.spec.memory import RANK_OVERHEAD_BYTES, CacheBudget, count_pages, count_swap_pages
from shardstep.engine.spec.model import DType, FallbackSpec, dtype_bytes
from shardstep.engine.spec.pages import CacheDType, head_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

# A pool measures these: CUDA's context, the graphs and a reserve, and a step's buffers for each of its tokens.
_GPU_BASE_BYTES, _GPU_TOKEN_BYTES = 1536 << 20, 256 << 10


@dataclass(frozen=True)
class Footprint:
    layer_groups: LayerGroups
    head_bytes: int
    """The keys and values of one token and one KV head."""
    heads: list[list[tuple[int, int]]]
    """For each rank and layer, the query heads and the KV heads."""
    weight_bytes: list[int]

    @classmethod
    def of(cls, sharding: Sharding, dtype: DType, cache_dtype: CacheDType) -> "Footprint":
        spec, tp = sharding.spec, sharding.tp
        layers = [sharding.heads(layer) for layer in range(len(spec.layers))]
        heads = [[(len(layer[rank].queries), len(layer[rank].kv)) for layer in layers] for rank in range(tp)]
        weight_bytes = [count_weight_bytes(sharding, rank, dtype) for rank in range(tp)]
        return cls(sharding.layer_groups, head_bytes(spec.head_size, dtype, cache_dtype), heads, weight_bytes)

    @classmethod
    def of_fallback(cls, spec: FallbackSpec, config: Any, dtype: DType, cache_dtype: CacheDType) -> "Footprint":
        """Estimates from the usual names in transformers' config, as if no layer had a window."""
        queries, num_layers, size = config.num_attention_heads, config.num_hidden_layers, dtype_bytes(dtype)
        kv = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or queries
        head_size = getattr(config, "head_dim", None) or config.hidden_size // queries
        heads = [[(queries, kv)] * num_layers]
        return cls(
            group_layers((None,) * num_layers),
            head_bytes(head_size, dtype, cache_dtype),
            heads,
            [spec.num_parameters * size],
        )

    def page_bytes(self, rank: int, page_size: int) -> int:
        return sum(self.layer_groups.largest_by_slot([kv for _, kv in self.heads[rank]])) * self.head_bytes * page_size

    def count_pages(
        self, ranks: Sequence[int], memory: int, budget: CacheBudget, page_size: int, step_tokens: int, is_gpu: bool
    ) -> int:
        """The pages of each of these ranks, which share that memory. A rank is listed once for each replica."""
        overhead = _GPU_BASE_BYTES + step_tokens * _GPU_TOKEN_BYTES if is_gpu else RANK_OVERHEAD_BYTES
        free = max(memory - sum(self.weight_bytes[rank] + overhead for rank in ranks), 0)
        together = sum(self.page_bytes(rank, page_size) for rank in ranks)
        if not is_gpu:  # The swap space then comes out of the same memory.
            of_one_replica = sum(self.page_bytes(rank, page_size) for rank in set(ranks))
            free -= count_swap_pages(budget, of_one_replica, free) * together
        return count_pages(budget, page_size, len(self.layer_groups.windows), together, max(free, 0))
