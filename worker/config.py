"""What the driver and a rank tell each other before the first step."""

from dataclasses import dataclass, field
from typing import Literal

from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.sampling.grammars import Vocabulary
from shardstep.engine.spec.memory import CacheBudget
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec
from shardstep.engine.spec.pages import CacheDType
from shardstep.worker.changes import WeightsVersion

Attention = Literal["auto", "native", "triton", "flash_attention_2", "flash_attention_3", "sdpa", "eager"]
Speculate = Literal["auto", "off", "lookup", "mtp"]


@dataclass(frozen=True)
class DraftModel:
    spec: ModelSpec
    weight_paths: tuple[str, ...]
    weight_index: dict[str, int] = field(repr=False)


@dataclass(frozen=True)
class GroupConfig:
    """The settings that all ranks of a group share."""

    spec: ModelSpec | FallbackSpec
    weight_paths: tuple[str, ...]
    dtype: DType
    tp: int
    attention: Attention
    limits: Limits
    cache: CacheBudget
    page_size: int | None
    """If None, the kernels choose."""
    cache_dtype: CacheDType = "auto"
    speculate: Speculate = "off"
    draft: DraftModel | None = None
    logits_processors: tuple[str, ...] = ()
    exact: bool | None = None
    cuda_graphs: bool | None = None
    overlap: bool | None = None
    compile: bool = False
    stall_timeout: float = 30.0
    collective_timeout: float = 24 * 3600.0
    """How long a rank waits for another. It is long because only the driver can tell a slow rank from a hung one."""
    shape: CacheShape | None = None
    """After a restart, the cache shape of the group that failed, so that the admitted requests still fit."""
    vocabulary: Vocabulary | None = field(default=None, repr=False)
    """Grammars need it, and they run only on rank 0."""
    weight_index: dict[str, int] = field(default_factory=dict, repr=False)
    """Which of `weight_paths` has each tensor, if the checkpoint has an index."""
    stamps: dict[str, str | None] = field(default_factory=dict, repr=False)
    """The stamp of each file that this rank loads. The load fails if a file's stamp has changed by its end."""
    weights_digest: str | None = None
    """With `quantize=int4`, what identifies the weights among those whose scales have been saved."""
    weights: WeightsVersion = field(default=WeightsVersion(), repr=False)
    """The version to load."""


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank runs."""

    rank: int
    host: str
    """The address at which the driver and the other ranks reach it. It listens on no other."""
    neighbours: tuple[int, ...]
    """The ranks on its node, itself included."""
    num_cores: int | None = None
    """How many cores this rank may use. None is all that the process may use."""
    gpu: int | None = None
    """Its index among the GPUs that the process sees. None is the CPU."""
    memory_share: float = 1.0
    """The share of the node's memory that `neighbours` may use together. Other groups may use the rest."""
    survivors: tuple[int, ...] = ()
    """The ranks that come from the last group, and so have their weights in memory already."""


@dataclass(frozen=True)
class Rendezvous:
    """Where rank 0 waits for the driver and for the other ranks."""

    host: str
    driver_port: int
    secret: bytes
    store_port: int
    segment: str
    """The address of the shared memory through which the ranks of one host communicate."""


@dataclass(frozen=True)
class Inspection:
    """What a rank tells the driver once it has checked its device and kernels, before any weights are fetched."""

    kernels: str
    passed_over: tuple[str, ...]
    step_tokens: int
    """The largest step that suits this rank. It counts only if the user has not set `max_batch_tokens`."""


@dataclass(frozen=True)
class Ready:
    """What a rank tells the driver once it has loaded."""

    weight_bytes: int
    cache_bytes: int
    shape: CacheShape
    collectives: str
    splits_rows: bool
    kernels: str
    is_exact: bool
    device: str
    has_graphs: bool
    overlaps: bool
    drafter: str
    """What drafts tokens: `off`, `lookup`, `mtp` or `draft_model`."""
    passed_over: tuple[str, ...]
    """Why `attention=auto` did not take each faster backend."""
