"""Giving up the memory of tensors while the tensors themselves, and the ops that are bound to them, stay."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def list_tensors(tree: object) -> Iterator[Tensor]:
    """Every tensor in nested dataclasses, dicts, lists and tuples, in a fixed order."""
    if isinstance(tree, Tensor):
        yield tree
    elif is_dataclass(tree):
        yield from list_tensors([getattr(tree, each.name) for each in fields(tree)])
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from list_tensors(branch)


def discard_pages(tensor: Tensor) -> None:
    """Gives back the whole pages of a tensor on the host. Its address stays valid, and its values are lost."""
    start, end = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
    if tensor.is_cpu and tensor.is_contiguous() and (length := end - end % mmap.PAGESIZE - start) > 0:
        _madvise(start, length, mmap.MADV_DONTNEED)


class Loan:
    """The tensors lose their values, and may not be used until `take_back`. On a GPU they then lie elsewhere."""

    def __init__(self, tensors: Iterable[Tensor], frees_storage: bool) -> None:
        """Without `frees_storage`, they must be on the host, and keep the addresses that native ops have."""
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        distinct = {tensor.data_ptr(): tensor for tensor in tensors if tensor.numel()}.values()
        if not frees_storage:
            for tensor in distinct:
                discard_pages(tensor)
            return
        storages, covered = {}, Counter[int]()
        for tensor in distinct:
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage
            covered[storage.data_ptr()] += tensor.nbytes
        for address, storage in storages.items():
            if covered[address] == storage.nbytes() and storage.resizable():  # Nobody would refill any other part.
                self._freed.append((storage, storage.nbytes()))
                storage.resize_(0)

    def take_back(self) -> None:
        for storage, num_bytes in self._freed:
            storage.resize_(num_bytes).fill_(0)
