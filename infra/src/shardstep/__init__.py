"""Shardstep: a tensor-parallel LLM serving pool. The names in `__all__` are public; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardstep.cluster.api.chat import Chat
    from shardstep.cluster.api.errors import InvalidRequest, Overloaded, ShardstepError, Unavailable
    from shardstep.cluster.api.handle import Handle
    from shardstep.cluster.api.results import Chunk, Result, Status
    from shardstep.cluster.client import Client
    from shardstep.cluster.pool import Pool
    from shardstep.engine.core.sampling import Sampling

__all__ = [
    "Chat",
    "Chunk",
    "Client",
    "Handle",
    "InvalidRequest",
    "Overloaded",
    "Pool",
    "Result",
    "Sampling",
    "ShardstepError",
    "Status",
    "Unavailable",
]

# Imported on first use, so that a client or a rank never loads what only the driver needs.
_MODULES = {
    "cluster.api.chat": ("Chat",),
    "cluster.api.errors": ("InvalidRequest", "Overloaded", "ShardstepError", "Unavailable"),
    "cluster.api.handle": ("Handle",),
    "cluster.api.results": ("Chunk", "Result", "Status"),
    "engine.core.sampling": ("Sampling",),
    "cluster.pool": ("Pool",),
    "cluster.client": ("Client",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"shardstep.{module}"), name)
    raise AttributeError(f"module 'shardstep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
