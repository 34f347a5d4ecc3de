"""Writing a trainer's tensors to safetensors files as they come. The library's own writer needs them all at once."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, brief

if TYPE_CHECKING:
    from torch import Tensor

_HEADER_BYTES = 32 << 10  # Kept free at the start of a file. The format allows a header to be padded with spaces.
_FILE_BYTES = 256 << 20  # A file is removed only when later updates have replaced all its tensors.
_NAME = re.compile(r"\w+(\.\w+)+", re.ASCII)
_MAX_NAME_LENGTH = 512
# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a parameter's name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TYPES = {
    **{"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "float8_e4m3fn": "F8_E4M3"},
    **{"float8_e8m0fnu": "F8_E8M0", "uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64", "bool": "BOOL"},
}


def name_tensors(source: object) -> Iterator[tuple[str, "Tensor"]]:
    """Checks each pair as it comes. What the source itself raises is passed on."""
    import torch

    if isinstance(source, bytes | torch.Tensor | torch.nn.Module) or not isinstance(source, Iterable):
        raise _refuse(f"Give a folder, a state dict or (name, tensor) pairs, not a {type(source).__name__}.")
    seen = set()
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str() as given, torch.Tensor() as tensor):
                name = _WRAPPERS.sub("", given)
            case _:
                raise _refuse(f"Each item must be a name and a torch tensor, not {brief(pair)}.")
        if len(name) > _MAX_NAME_LENGTH or not _NAME.fullmatch(name):
            raise _refuse(f"The model has no tensor {brief(name)}.")
        if ".lora_A." in name or ".base_layer." in name:
            raise _refuse(f"{name} is a PEFT model's. Save its adapter for load_adapter(), or merge_and_unload() it.")
        if name in seen:
            raise _refuse(f"The tensor {name} is given twice.")
        if type(tensor.data) is not torch.Tensor or tensor.is_meta or tensor.layout != torch.strided:
            raise _refuse(f"{name} is not a plain tensor with its values. Of a sharded one, give its full_tensor().")
        if _type_of(tensor) is None:
            raise _refuse(f"The tensor {name} is {tensor.dtype}, which no checkpoint has.")
        seen.add(name)
        yield name, tensor
    if not seen:
        raise _refuse("The source has no tensors. An iterator gives them only once.")


class TensorFiles:
    """A context manager. The files are whole once its block has ended without an error."""

    def __init__(self, new_path: Callable[[], str]) -> None:
        self.paths: list[str] = []
        self._new_path = new_path
        self._file: BinaryIO | None = None
        self._entries, self._num_bytes = "", 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            with self._writing():
                self._finish_file()
        elif self._file:
            with suppress(OSError):
                self._file.close()

    def write(self, name: str, tensor: "Tensor") -> None:
        import torch

        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        is_full = self._num_bytes >= _FILE_BYTES or len(self._entries) > _HEADER_BYTES - 2 * _MAX_NAME_LENGTH
        with self._writing():
            if is_full or self._num_bytes % tensor.element_size():  # The format has no padding to align a tensor.
                self._finish_file()
            if not self._file:
                self.paths.append(self._new_path())
                self._file = open(self.paths[-1], "xb")  # noqa: SIM115
                self._file.seek(_HEADER_BYTES)
            self._file.write(data.data)
        offsets = [self._num_bytes, self._num_bytes + len(data)]
        entry = {"dtype": _type_of(tensor), "shape": list(tensor.shape), "data_offsets": offsets}
        self._entries, self._num_bytes = f'{self._entries},"{name}":{json.dumps(entry)}', offsets[1]

    def _finish_file(self) -> None:
        if file := self._file:
            header = f"{{{self._entries[1:]}}}".encode().ljust(_HEADER_BYTES - 8)
            self._file, self._entries, self._num_bytes = None, "", 0
            with file:
                file.seek(0)
                file.write(len(header).to_bytes(8, "little") + header)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardstepError(f"Cannot write {self.paths[-1]} (update_dir): {error.strerror}.") from None


def _type_of(tensor: "Tensor") -> str | None:
    return _TYPES.get(str(tensor.dtype).removeprefix("torch."))


def _refuse(message: str) -> InvalidRequest:
    return InvalidRequest(message, "source")
