"""How many bits the option `quantize` gives each matrix."""

from collections.abc import Iterator
from dataclasses import replace

from shardstep.engine.spec.matrices import MatrixShare, Role
from shardstep.engine.spec.model import IntegerCode, ModelSpec

_SMALL_GROUP, _LARGE_GROUP = 32, 64
_SENSITIVE_SHARE = 0.05  # With int4, at most this share of the layers' weights is in int8.


def quantized(spec: ModelSpec, code: IntegerCode) -> ModelSpec:
    """The spec of the same model, with its matrices quantised as they load."""
    sizes = _count_weights(spec)
    room, chosen = _SENSITIVE_SHARE * sum(sizes.values()), set()
    for matrix in _most_sensitive_first(spec) if code == "int4" else ():
        if sizes[matrix] <= room:
            room -= sizes[matrix]
            chosen.add(matrix)
    return replace(spec, quantize=code, sensitive_matrices=frozenset(chosen), mlp_unit=_LARGE_GROUP)


def choose_code(spec: ModelSpec, share: MatrixShare) -> IntegerCode | None:
    """None leaves the matrix in the pool's dtype. A router stays so, since a small error there picks other experts."""
    if spec.quantize is None or share.role == "router":
        return None
    is_sensitive = share.role in ("head", "positions") or (share.role, share.layer) in spec.sensitive_matrices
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
    values = replace(qkv, role="values", parts=qkv.parts[2:])
    if (choose_code(spec, qkv), choose_code(spec, values)) != ("int4", "int8"):
        return [qkv]
    return [replace(qkv, parts=qkv.parts[:2]), values]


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


def _count_weights(spec: ModelSpec) -> dict[tuple[Role, int], int]:
    """The weights of each layer's matrices, for each column of the hidden state. Here `qkv` leaves out the values."""
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    sizes: dict[tuple[Role, int], int] = {}
    for index, layer in enumerate(spec.layers):
        down = layer.mlp_size * (layer.experts.count if layer.experts else 1)
        sizes["qkv", index], sizes["values", index], sizes["attention_out", index] = queries + keys, keys, queries
        sizes["up", index], sizes["down", index] = down * (2 if spec.is_gated else 1), down
    return sizes
