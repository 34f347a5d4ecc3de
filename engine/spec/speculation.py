"""What drafts cost for a model, estimated from its spec so that every rank decides alike and no clock is needed."""

from dataclasses import replace

from shardstep.engine.core.limits import Speculation
from shardstep.engine.spec.matrices import RankMatrices
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec, dtype_bytes
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

# The cost of a row, as a share of a step that is bound by reading weights of one byte each. infra/bench/matmul.py
# shows the CPU's. The GPU's is a cautious guess from its ratio of arithmetic to bandwidth.
_CPU_ROW_COST, _GPU_ROW_COST = 0.2, 0.02
_INTEGER_GAIN = 0.6  # Quantised matmuls on a CPU multiply bytes.
_MAX_STEP_COST = 0.3


def plan_speculation(spec: ModelSpec | FallbackSpec, dtype: DType, is_gpu: bool, has_model: bool) -> Speculation:
    if isinstance(spec, FallbackSpec):
        return Speculation(_GPU_ROW_COST if is_gpu else 2 * _CPU_ROW_COST / dtype_bytes(dtype))
    shared, routed, size = _count_weights(spec, dtype)
    row_cost = (_GPU_ROW_COST if is_gpu else _CPU_ROW_COST * (_INTEGER_GAIN if size < 1.5 else 1)) / size
    # A further row mostly goes to other experts, whose weights must then be read too.
    experts = next((layer.experts for layer in spec.layers if layer.experts), None)
    unshared = routed / (shared + routed) * (1 - experts.per_token / experts.count) if experts else 0
    return Speculation(row_cost + (1 - row_cost) * unshared, has_model)


def step_cost(drafting: ModelSpec, main: ModelSpec, dtype: DType) -> float:
    """A step of the drafting model, as a share of the main model's."""
    (own, own_routed, own_size), (shared, routed, size) = (_count_weights(each, dtype) for each in (drafting, main))
    return min(1.5 * (own + own_routed) * own_size / ((shared + routed) * size), _MAX_STEP_COST)


def shard_draft_model(spec: ModelSpec, tp: int, splits_rows: bool = False) -> Sharding:
    """A model with fewer heads than there are ranks runs whole on each of them."""
    tp = tp if tp <= spec.max_tp else 1
    return Sharding(spec, tp, splits_rows and tp > 1 and not spec.reorders_inputs)


def mtp_spec(spec: ModelSpec) -> ModelSpec | None:
    """The MTP layer as a model of its own, if the family has one."""
    if spec.mtp is None:
        return None
    names = replace(spec.names, layer=spec.mtp.layer, final_norm=spec.mtp.final_norm)
    return replace(spec, names=names, layers=(spec.mtp.spec,), sensitive_matrices=frozenset())


def _count_weights(spec: ModelSpec, dtype: DType) -> tuple[int, int, float]:
    """The weights that every token takes, those of one token's experts, and the mean bytes of a weight."""
    sharding, table = Sharding(spec, 1), spec.vocab_size * spec.hidden_size
    matrices, stored, routed, total = RankMatrices(sharding, 0), 0, 0, table
    for index, layer in enumerate(spec.layers):
        total += sum(copies * share.width * share.depth for copies, share in matrices.list_layer(index))
        if experts := layer.experts:
            one = sum(share.width * share.depth for share in matrices.expert(index, experts, 0))
            stored, routed = stored + one * experts.count, routed + one * experts.per_token
    is_quantized = spec.quantization or spec.quantize
    size = count_weight_bytes(sharding, 0, dtype) / (total + table * (not spec.has_tied_head))
    return total - stored, routed, min(size, dtype_bytes(dtype)) if is_quantized else dtype_bytes(dtype)
