"""The size of a rank's matrices, from the spec alone. Norms and padding add a little."""

import math

from shardstep.engine.spec.matrices import MatrixShare, RankMatrices
from shardstep.engine.spec.model import DType, ModelSpec, dtype_bytes
from shardstep.engine.spec.precision import bits_per_weight, choose_code, split_values
from shardstep.engine.spec.quantization import Scheme
from shardstep.engine.spec.sharding import Sharding


def count_weight_bytes(sharding: Sharding, rank: int, dtype: DType) -> int:
    spec, names, matrices = sharding.spec, sharding.spec.names, RankMatrices(sharding, rank)
    shares = [(1, matrices.vocabulary("head" if spec.has_tied_head else "embedding", names.embedding))]
    shares += [] if spec.has_tied_head else [(1, matrices.vocabulary("head", names.head))]
    shares += [(1, matrices.positions(names.position_embedding))] if names.position_embedding else []
    shares += [(1, share) for share in matrices.layer_embeddings()] if spec.layer_embedding_size else []
    return _count_with_layers(spec, matrices, shares, dtype)


def count_mtp_bytes(sharding: Sharding, rank: int, dtype: DType) -> int:
    """For the spec of an MTP layer, which has no embedding or head of its own."""
    spec, matrices = sharding.spec, RankMatrices(sharding, rank)
    assert spec.mtp
    return _count_with_layers(spec, matrices, [(1, matrices.mtp_projection(spec.mtp.projection))], dtype)


def _count_with_layers(
    spec: ModelSpec, matrices: RankMatrices, shares: list[tuple[int, MatrixShare]], dtype: DType
) -> int:
    """Each of `shares` comes with the number of its copies."""
    for layer in range(len(spec.layers)):
        shares += [(copies, each) for copies, share in matrices.list_layer(layer) for each in split_values(spec, share)]
    bits = sum(copies * share.width * len(share.inputs) * _bits(spec, share, dtype) for copies, share in shares)
    return round(bits / 8)


def _bits(spec: ModelSpec, share: MatrixShare, dtype: DType) -> float:
    """The bits of one weight, with its part of the scales. Parts are joined as in formats/regroup.py."""
    if code := choose_code(spec, share):
        return bits_per_weight(code, share)
    if share.role in ("router", "key_up"):  # Checkpoints leave the first in floats, and the second is expanded.
        return 8 * dtype_bytes(dtype)
    expected = [_expect_scheme(spec, name) for name in {part.name for part in share.parts}]
    schemes = [scheme for scheme in expected if scheme]
    if len(schemes) < len(expected) or len({scheme.code.startswith("int") for scheme in schemes}) > 1:
        return 8 * dtype_bytes(dtype)
    group_size = math.gcd(*(scheme.group_size or 0 for scheme in schemes)) or share.depth
    group_bits = max((32 if scheme.code == "e4m3" else 16) + 8 * scheme.has_zeros for scheme in schemes)
    return max(scheme.bits for scheme in schemes) + group_bits / group_size


def _expect_scheme(spec: ModelSpec, name: str) -> Scheme | None:
    is_skipped = spec.quantization and spec.quantization.skips(spec.names.spell_out(name))
    return None if is_skipped else spec.find_scheme(name)
