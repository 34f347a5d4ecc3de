"""Collectives over torch.distributed, for GPUs and for CPU ranks that share no memory."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, FileStore, PrefixStore
from xxhash import xxh3_64_intdigest

from shardstep.engine.collectives.interface import Collectives, Gather
from shardstep.engine.collectives.symmetric import Reducer, SymmetricMemory
from shardstep.engine.errors import EngineError, GroupBroken
from shardstep.engine.kernels.interface import Op
from shardstep.engine.spec.sharding import Split
from shardstep.engine.system.device import CPU

_CHECKED_ELEMENTS = 4096
_MEETING_TIMEOUT = timedelta(seconds=20)  # The ranks set out together, so only one that has failed is this late.


class Distributed:
    """Everything goes over gloo, until the `use_` methods choose something quicker. All ranks must call the same ones.

    `dtype` is the pool's. Activations are all-reduced in it.
    """

    def __init__(
        self, store: Any, rank: int, size: int, host: str, timeout: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.rank = rank
        self.size = size
        self.name = "gloo"
        self.can_be_captured = False
        self._device, self._dtype = device, dtype
        self._timeout = timedelta(seconds=timeout)
        # Left to itself, gloo would listen on whatever the host's name resolves to.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = self._timeout
        self._store = store  # torch keeps no reference to a store that is written in Python.
        self._gloo = gloo(store, rank, size, options)
        self._backend = self._gloo, dist.ProcessGroup.BackendType.GLOO
        self._group = self._make_group(store)
        self._control: Collectives | None = None
        self._reducers: list[Reducer] = []
        self._send_buffers: dict[tuple[object, ...], Tensor] = {}

    def use_for_control(self, shared_memory: Collectives) -> None:
        """Control messages take microseconds in shared memory, and hundreds of those over gloo."""
        self._control = shared_memory

    def use_nccl(self, interface: str | None) -> None:
        """Move activations to NCCL, or RCCL on ROCm. It connects at once, because the store closes soon after."""
        if interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # Registering a graph's buffers can hang its replay.
        os.environ.setdefault("NCCL_DEBUG", "WARN")  # Else NCCL does not print why it has failed.
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # Else NCCL would poll the store after it has closed.
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = self._timeout
        backend = nccl(PrefixStore("nccl", self._store), self.rank, self.size, options)
        backend.eager_connect_single_device(self._device)
        self._backend = backend, dist.ProcessGroup.BackendType.NCCL
        self._group = self._make_group(self._store)
        self.name, self.can_be_captured = "NCCL", True

    def use_symmetric_memory(self) -> None:
        """Use those of its all-reduces that agree with NCCL's on every rank. `name` says which, or why none."""
        memory: list[SymmetricMemory] = []
        reducers: list[Reducer] = []
        obstacle = self._try_on_all(lambda: memory.append(SymmetricMemory(self._dtype, self._device, self.size)))
        with ExitStack() as cleanup:
            obstacle = obstacle or self._try_on_all(lambda: reducers.extend(self._connect(memory[0], cleanup)))
            for reducer in [] if obstacle else reducers:
                if not (obstacle := self._try_on_all(partial(self._check_reducer, reducer))):
                    self._reducers.append(reducer)
        if self._reducers:
            self.name += f" and symmetric memory ({', '.join(reducer.name for reducer in self._reducers)})"
        else:
            self.name += f", without symmetric memory ({obstacle})"

    def check_all_reduce(self) -> None:
        """Raises on every rank unless a sum of known numbers comes out right on all of them."""
        pattern = torch.arange(_CHECKED_ELEMENTS, device=self._device) % 3 - 1
        # With such small integers, every partial sum is exact in any dtype.
        summed = (pattern * (self.rank % 2 + 1)).to(self._dtype)
        self._sum(summed)
        is_right = torch.equal(summed, (pattern * (self.size + self.size // 2)).to(self._dtype))
        if wrong := [rank for rank, (vote,) in enumerate(self.all_reduce_words([is_right])) if not vote]:
            raise EngineError(
                f"An all-reduce over {self.name} gave rank {wrong[0]} a wrong sum. Between GPUs, the usual cause is "
                "that IOMMU or ACS breaks peer-to-peer access. Turn that off, or set NCCL_P2P_DISABLE=1."
            )

    def allocate(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self._device)

    def all_reduce(self, buffer: Tensor) -> Op:
        """Sums a contiguous buffer over the ranks, in place. Every rank gets the same bits."""

        def run(rows: int) -> None:
            summed = buffer[:rows].view(-1).to(self._dtype)
            next((reducer.run for reducer in self._reducers if reducer.takes(summed)), self._sum)(summed)
            if buffer.dtype != self._dtype:
                buffer[:rows] = summed.view_as(buffer[:rows])

        return run

    def gather_columns(self, buffer: Tensor, split: Split, own: Tensor | None = None) -> Gather:
        widest, width, is_copied = max(map(len, split)), len(split[self.rank]), own is not None
        # An all-gather takes contiguous shares of one size. Gathers never overlap, so they can share their buffers.
        shape = (*buffer.shape[:-1], widest)
        if (*shape, buffer.dtype) not in self._send_buffers:
            self._send_buffers[*shape, buffer.dtype] = buffer.new_zeros(shape)
        sent, is_even = self._send_buffers[*shape, buffer.dtype], widest * self.size == buffer.shape[-1]
        source = sent[..., :width] if own is None else own

        def run(rows: int) -> None:
            if is_copied:
                sent[:rows, ..., :width] = source[:rows]
            if is_even and sent[:rows].numel() == widest:  # The shares of a single row arrive in their places.
                return self._all_gather(buffer[:rows], sent[:rows])
            shares = sent.new_empty(self.size, rows, *shape[1:])
            self._all_gather(shares, sent[:rows])
            if is_even:
                buffer[:rows].unflatten(-1, (self.size, widest)).copy_(shares.movedim(0, -2))
            else:
                parts = [share[..., : len(columns)] for share, columns in zip(shares, split, strict=True)]
                torch.cat(parts, dim=-1, out=buffer[:rows])

        return Gather(source, [run])

    def gather_rows(self, buffer: Tensor, keys: Tensor, own_range: range) -> list[Op]:
        def run(rows: int) -> None:
            bits = buffer[:rows].view(torch.int32)  # Adding zeros as integers changes no bit.
            bits.masked_fill_(((keys[:rows] < own_range.start) | (keys[:rows] >= own_range.stop))[:, None], 0)
            self._sum(bits)

        return [run]

    def all_reduce_words(self, words: Sequence[int]) -> list[list[int]]:
        if self._control:
            return self._control.all_reduce_words(words)
        table = torch.zeros(self.size, len(words), dtype=torch.int64)
        table[self.rank] = torch.tensor(words)
        self._sum_on_host(table)
        return table.tolist()

    def broadcast(self, payload: bytes, size: int) -> bytes:
        if self._control:
            return self._control.broadcast(payload, size)
        received = bytearray(payload if self.rank == 0 else size)
        _wait(self._gloo.broadcast, torch.frombuffer(received, dtype=torch.uint8), 0)
        return bytes(received)

    def abandon(self) -> None:
        """Ranks that wait on gloo notice when this process ends and its sockets close."""
        if self._control:
            self._control.abandon()

    def interrupt(self) -> None:
        """Aborting NCCL ends its kernels. Nothing ends one of symmetric memory that waits for a dead rank."""
        self.abandon()
        backend, _ = self._backend
        if backend is not self._gloo:
            backend.abort()

    def wait_for_watchdog(self) -> None:
        """Returns once NCCL's watchdog thread has seen every collective end, and so has no events left to poll."""
        self._group._wait_for_pending_works()

    def _sum(self, x: Tensor) -> None:
        if x.is_cpu:
            self._sum_on_host(x)
        else:
            _wait(self._group.allreduce, [x], _on_this_stream(AllreduceOptions()))

    def _sum_on_host(self, x: Tensor) -> None:
        """Two ranks swap their tensors. gloo's ring would send the same bytes in four times as many messages."""
        if self.size != 2:
            return _wait(self._gloo.allreduce, [x])
        theirs, peer = torch.empty_like(x), 1 - self.rank

        def swap() -> None:
            for work in (self._gloo.recv([theirs], peer, 0), self._gloo.send([x], peer, 0)):
                work.wait()

        _wait(swap)
        x.add_(theirs)

    def _all_gather(self, out: Tensor, own: Tensor) -> None:
        # torch 2.13 gave the method this name.
        gather = getattr(self._group, "all_gather_single", None) or self._group._allgather_base
        _wait(gather, out.view(-1), own.view(-1), _on_this_stream(AllgatherOptions()))

    def _connect(self, memory: SymmetricMemory, cleanup: ExitStack) -> list[Reducer]:
        """The ranks meet in a private file, because the group's own store is served by rank 0's Python threads."""
        path = b""
        try:
            if self.rank == 0:
                path = os.fsencode(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardstep-")))
        finally:  # The others wait for the path, even if there is none.
            path = self.broadcast(path, size) if (size := self.all_reduce_words([len(path)])[0][0]) else b""
        if not os.path.isdir(folder := os.fsdecode(path)):
            raise EngineError("the ranks share no temporary folder")
        store = FileStore(os.path.join(folder, "store"), self.size)
        store.set_timeout(_MEETING_TIMEOUT)
        return memory.connect(self._make_group(store), os.path.basename(folder))

    def _make_group(self, store: Any) -> Any:
        backend, kind = self._backend
        group: Any = dist.ProcessGroup(PrefixStore("group", store), self.rank, self.size)
        group._set_default_backend(kind)
        group._register_backend(torch.device(self._device.type), kind, backend)
        return group

    def _try_on_all(self, attempt: Callable[[], object]) -> str | None:
        """Returns None if the attempt succeeded on every rank, and otherwise the cause."""
        cause = None
        try:
            attempt()
        except Exception as error:  # torch raises many kinds, and all of them mean that NCCL must do.
            cause = str(error).partition("\n")[0] or type(error).__name__
        failed = [rank for rank, (vote,) in enumerate(self.all_reduce_words([cause is not None])) if vote]
        return cause or (f"it failed on rank {failed[0]}" if failed else None)

    def _check_reducer(self, reducer: Reducer) -> None:
        """Every rank makes all of these calls, whatever it finds, so that none is left waiting."""
        generator, is_right = torch.Generator(CPU).manual_seed(self.rank), True
        for count in (8, _CHECKED_ELEMENTS, _CHECKED_ELEMENTS, reducer.max_bytes // self._dtype.itemsize):
            found = torch.randn(count, generator=generator).to(self._device, self._dtype)
            expected = found.to(torch.float32, copy=True)
            self._sum(expected)
            reducer.run(found)
            digests = self.all_reduce_words([xxh3_64_intdigest(found.float().cpu().numpy().data) >> 1])
            is_close = torch.allclose(found.float(), expected, rtol=0.02, atol=0.02 * self.size)
            is_right &= is_close and all(digest == digests[0] for digest in digests)
        if not is_right:
            raise EngineError(f"its {reducer.name} sum differs from NCCL's")


def _on_this_stream(options: Any) -> Any:
    """NCCL then runs on the caller's stream. Its own stream would cost two events for each collective."""
    options.asyncOp = False
    return options


def _wait(collective: Callable[..., Any], *arguments: object) -> None:
    """gloo returns work to wait for. NCCL returns None, once its kernel is queued."""
    try:
        if (work := collective(*arguments)) is not None:
            work.wait()
    except RuntimeError as error:
        raise GroupBroken(f"Lost another rank: {error}") from error
