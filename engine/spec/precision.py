"""How many bits the option `quantize` gives each matrix."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardstep.engine.spec.layers import Attention
from shardstep.engine.spec.matrices import MatrixShare, RankMatrices, Role
from shardstep.engine.spec.model import IntegerCode, ModelSpec
from shardstep.engine.spec.sharding import Sharding

_SMALL_GROUP, _LARGE_GROUP = 32, 64
_SENSITIVE_SHARE = 0.05  # With int4, at most this share of the layers' weights is in int8.
# A small error in a router picks other experts, and one in a decay builds up. A key_up is multiplied transposed.
_FLOAT_ROLES = ("router", "decay", "key_up")
_INT8_ROLES = ("head", "positions", "layer_inputs", "latent", "value_up")


def quantized(spec: ModelSpec, code: IntegerCode) -> ModelSpec:
    """The spec of the same model, with its matrices quantised as they load."""
    sizes = _count_weights(spec)
    room, chosen = _SENSITIVE_SHARE * sum(sizes.values()), set()
    for matrix in _most_sensitive_first(spec) if code == "int4" else ():
        if 0 < sizes[matrix] <= room:
            room -= sizes[matrix]
            chosen.add(matrix)
    return replace(spec, quantize=code, sensitive_matrices=frozenset(chosen), mlp_unit=_LARGE_GROUP)


def choose_code(spec: ModelSpec, share: MatrixShare) -> IntegerCode | None:
    """None leaves the matrix in the pool's dtype."""
    if spec.quantize is None or share.role in _FLOAT_ROLES:
        return None
    is_sensitive = share.role in _INT8_ROLES or (share.role, share.layer) in spec.sensitive_matrices
    return "int8" if is_sensitive else spec.quantize


def choose_group_size(code: IntegerCode, share: MatrixShare) -> int:
    """How many neighbouring inputs share a bfloat16 scale. A head has a few inputs whose weights dwarf the others."""
    return _SMALL_GROUP if code == "int4" or share.role == "head" else _LARGE_GROUP


def list_groups(quantize: IntegerCode) -> set[tuple[IntegerCode, int]]:
    """Each code and size of group that a model's matrices may have with that option."""
    return {(quantize, _SMALL_GROUP), ("int8", _SMALL_GROUP), ("int8", _LARGE_GROUP)}


def bits_per_weight(code: IntegerCode, share: MatrixShare) -> float:
    return {"int8": 8, "int4": 4}[code] + 16 / choose_group_size(code, share)


def split_values(spec: ModelSpec, qkv: MatrixShare) -> list[MatrixShare]:
    """A matrix has one code, so values that have more bits than the queries and keys are a matrix of their own."""
    values = replace(qkv, role="values", parts=qkv.parts[-1:])
    if not _has_values(spec, qkv) or (choose_code(spec, qkv), choose_code(spec, values)) != ("int4", "int8"):
        return [qkv]
    return [replace(qkv, parts=qkv.parts[:-1]), values]


def _has_values(spec: ModelSpec, share: MatrixShare) -> bool:
    """Whether the matrix's last part gives the values of an attention layer."""
    mixer = None if share.layer is None else spec.layers[share.layer].mixer
    return share.role == "qkv" and isinstance(mixer, Attention) and mixer.cache_layer is None


def _most_sensitive_first(spec: ModelSpec) -> Iterator[tuple[Role, int]]:
    """For their size, rounding costs most in the last layers' down projections and in the values.

    Every token goes through all of a layer's attention but few of its experts, so there the attention comes next.
    """
    last_first = range(len(spec.layers))[::-1]
    num_last = max(len(last_first) // 12, 1)
    yield from (("down", layer) for layer in last_first[:num_last] if not spec.layers[layer].experts)
    yield from (("values", layer) for layer in last_first)
    for layer in last_first:
        if spec.layers[layer].experts:
            yield from (("qkv", layer), ("attention_out", layer))
    yield from (("down", layer) for layer in last_first[num_last:] if not spec.layers[layer].experts)


def _count_weights(spec: ModelSpec) -> Counter[tuple[Role, int]]:
    """The weights of each layer's matrices that may be in int4. Here `qkv` leaves out the values."""
    sizes, matrices = Counter[tuple[Role, int]](), RankMatrices(Sharding(spec, 1), 0)
    for layer in range(len(spec.layers)):
        for copies, share in matrices.list_layer(layer):
            num_values = len(share.parts[-1].columns) if _has_values(spec, share) else 0
            if share.role not in (*_FLOAT_ROLES, *_INT8_ROLES):
                sizes[share.role, layer] += copies * (share.width - num_values) * share.depth
                sizes["values", layer] += num_values * share.depth
    return sizes
