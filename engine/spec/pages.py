"""How a page of the cache stores keys and values."""

from typing import Literal

from shardstep.engine.spec.model import DType, dtype_bytes

CacheDType = Literal["auto", "int8"]
"""`auto` is the dtype of the pool."""


def head_bytes(head_size: int, dtype: DType, cache_dtype: CacheDType) -> int:
    """The size of one token's key and value for one KV head."""
    return int8_head_bytes(head_size) if cache_dtype == "int8" else 2 * head_size * dtype_bytes(dtype)


def int8_head_bytes(head_size: int) -> int:
    """The codes of a key and a value, padded to whole 32-bit words, and a float32 scale for each."""
    return 2 * (head_size + head_size % 2) + 8
