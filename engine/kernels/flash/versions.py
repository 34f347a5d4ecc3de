"""What each version of flash-attn can do, and where it is found."""

import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardstep.engine.errors import EngineError
from shardstep.engine.spec.model import DType


class AttentionNeeds(NamedTuple):
    dtype: DType
    head_size: int
    has_sinks: bool
    page_size: int | None


@dataclass(frozen=True)
class FlashVersion:
    name: str
    module: str
    prebuilt: tuple[str, int]
    """The repository and version that the `kernels` package fetches."""
    generations: range
    """The major NVIDIA compute capabilities that it supports."""
    page_multiple: int
    dtypes: tuple[DType, ...] = ("bfloat16", "float16")
    head_sizes: range = range(8, 257, 8)
    has_sinks: bool = False

    def obstacle(self, needs: AttentionNeeds) -> str | None:
        if needs.dtype not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}, not {needs.dtype}"
        if needs.head_size not in (sizes := self.head_sizes):
            return f"it takes head sizes that are multiples of {sizes.step} up to {sizes[-1]}, not {needs.head_size}"
        if needs.has_sinks and not self.has_sinks:
            return "it has no attention sinks, which the model uses"
        if needs.page_size and needs.page_size % self.page_multiple:
            return f"it takes a page_size that is a multiple of {self.page_multiple}, not {needs.page_size}"
        return None

    def load(self, generation: int, is_amd: bool, may_fetch: bool = False) -> Any:
        """Returns the installed package. Without one, `may_fetch` lets the `kernels` package download a build."""
        # One of flash-attn's two ROCm builds silently ignores soft caps, and the other ignores page tables.
        if is_amd or generation not in self.generations:
            raise EngineError(f"it does not run on {'AMD GPUs' if is_amd else f'compute capability {generation}'}")
        try:
            return importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == self.module
            cause = f"{self.module} is not installed" if is_absent else f"{self.module} cannot be imported ({error})"
        if not may_fetch:
            raise EngineError(cause)
        repository, version = self.prebuilt
        try:
            return importlib.import_module("kernels").get_kernel(repository, version=version)
        except ModuleNotFoundError:
            raise EngineError(cause) from None
        except Exception as error:
            raise EngineError(f"{cause}, and kernels cannot load {repository} ({error})") from error


FLASH_2 = FlashVersion("flash_attention_2", "flash_attn", ("kernels-community/flash-attn2", 4), range(8, 99), 256)
FLASH_3 = FlashVersion(
    "flash_attention_3", "flash_attn_interface", ("kernels-community/flash-attn3", 2), range(9, 10), 1
)
FASTEST_FIRST = (FLASH_3, FLASH_2)
