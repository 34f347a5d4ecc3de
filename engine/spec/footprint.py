"""What each rank would hold, estimated from a spec before anything has loaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.spec.layer_groups import LayerGroups, group_layers
from shardstep.engine.spec.layers import DeltaNet, LatentAttention, has_pages
from shardstep.engine.spec.memory import RANK_OVERHEAD_BYTES, CacheBudget, UnitBytes, count_cache, count_swap
from shardstep.engine.spec.model import DType, FallbackSpec, dtype_bytes
from shardstep.engine.spec.pages import CacheDType, head_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

# A pool measures these: CUDA's context, the graphs and a reserve, and a step's buffers for each of its tokens.
_GPU_BASE_BYTES, _GPU_TOKEN_BYTES = 1536 << 20, 256 << 10


@dataclass(frozen=True)
class Footprint:
    layer_groups: LayerGroups
    heads: list[list[tuple[int, int]]]
    """For each rank and each layer with pages, the query heads and the KV heads."""
    head_bytes: list[int]
    """For each layer with pages, what one token takes for one KV head."""
    state_bytes: list[int]
    """For each rank, one sequence's recurrent state."""
    weight_bytes: list[int]

    @classmethod
    def of(cls, sharding: Sharding, dtype: DType, cache_dtype: CacheDType) -> "Footprint":
        spec, ranks = sharding.spec, range(sharding.tp)
        layers = [sharding.heads(layer) for layer in spec.paged_layers]
        heads = [[(len(layer[rank].queries), len(layer[rank].kv)) for layer in layers] for rank in ranks]
        sizes, state_bytes = [], [0] * sharding.tp
        for index, layer in enumerate(spec.layers):
            if isinstance(mixer := layer.mixer, DeltaNet):
                for rank, own in enumerate(sharding.heads(index)):
                    state_bytes[rank] += len(own.queries) * mixer.head_state_bytes
            elif isinstance(mixer, LatentAttention):
                sizes.append((mixer.latent_size + mixer.rotary_size) * dtype_bytes(dtype))
            elif has_pages(mixer):
                sizes.append(head_bytes(mixer.head_size, dtype, cache_dtype))
        weight_bytes = [count_weight_bytes(sharding, rank, dtype) for rank in ranks]
        return cls(sharding.layer_groups, heads, sizes, state_bytes, weight_bytes)

    @classmethod
    def of_fallback(cls, spec: FallbackSpec, config: Any, dtype: DType, cache_dtype: CacheDType) -> "Footprint":
        """Estimates from the usual names in transformers' config, as if no layer had a window."""
        queries, num_layers, size = config.num_attention_heads, config.num_hidden_layers, dtype_bytes(dtype)
        kv = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or queries
        head_size = getattr(config, "head_dim", None) or config.hidden_size // queries
        heads, sizes = [[(queries, kv)] * num_layers], [head_bytes(head_size, dtype, cache_dtype)] * num_layers
        return cls(group_layers((None,) * num_layers), heads, sizes, [0], [spec.num_parameters * size])

    def page_bytes(self, rank: int, page_size: int) -> int:
        sizes = [kv * size for (_, kv), size in zip(self.heads[rank], self.head_bytes, strict=True)]
        return sum(self.layer_groups.largest_by_slot(sizes)) * page_size

    def shape_cache(
        self, ranks: Sequence[int], memory: int, budget: CacheBudget, page_size: int, limits: Limits, is_gpu: bool
    ) -> CacheShape:
        """The cache of each of these ranks, which share that memory. A rank is listed once for each replica."""
        overhead = _GPU_BASE_BYTES + limits.max_batch_tokens * _GPU_TOKEN_BYTES if is_gpu else RANK_OVERHEAD_BYTES
        free = max(memory - sum(self.weight_bytes[rank] + overhead for rank in ranks), 0)
        if not is_gpu:  # The swap space then comes out of the same memory.
            free -= sum(
                map(
                    mul,
                    count_swap(budget, self._unit_bytes(set(ranks), page_size), free),
                    self._unit_bytes(ranks, page_size),
                )
            )
        windows, sizes = self.layer_groups.windows, self._unit_bytes(ranks, page_size)
        num_pages, num_states = count_cache(budget, page_size, len(windows), limits.max_batch_requests, sizes, free)
        return CacheShape(page_size, windows, num_pages, num_states=num_states)

    def _unit_bytes(self, ranks: Collection[int], page_size: int) -> UnitBytes:
        return UnitBytes(
            sum(self.page_bytes(each, page_size) for each in ranks), sum(self.state_bytes[each] for each in ranks)
        )
