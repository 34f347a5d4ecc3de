"""How a checkpoint's matrices are quantised, as its config says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

Code = Literal["int8", "e4m3", "int4", "e2m1"]


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored."""

    layout: str
    """The name of the function that reads its tensors, in engine/formats/registry.py."""
    code: Code
    group_size: int | None = None
    """How many inputs share a scale. None is all of them."""
    block_width: int | None = 1
    """How many output columns share a scale. None is all of them."""
    has_zeros: bool = False
    is_reordered: bool = False
    """Whether a tensor says which group each input is in, so that a group's inputs need not be neighbours."""

    @property
    def name(self) -> str:
        if self.code == "e2m1":
            return "nvfp4" if self.group_size == 16 else "mxfp4"
        return "fp8" if self.code == "e4m3" else self.code

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "e2m1") else 8


@dataclass(frozen=True)
class Quantization:
    """A module's scheme is found by its name, then by a pattern, then by its kind. Patterns match from the start."""

    method: str
    linear: Scheme | None = None
    embedding: Scheme | None = None
    named: dict[str, Scheme] = field(default_factory=dict, hash=False)
    """A name stands for the modules inside it too."""
    patterns: tuple[tuple[str, Scheme], ...] = ()
    skipped: tuple[str, ...] = ()
    """Patterns of the modules that are left as floats.

    Writers leave more modules alone than their configs say, so these only guide estimates. A load goes by the tensors.
    """

    @property
    def schemes(self) -> set[Scheme]:
        every = (self.linear, self.embedding, *self.named.values(), *(scheme for _, scheme in self.patterns))
        return {scheme for scheme in every if scheme}

    @property
    def name(self) -> str:
        """What users are shown, such as `gptq int4`."""
        kinds = "+".join(sorted({scheme.name for scheme in self.schemes}))
        return kinds if kinds == self.method else f"{self.method} {kinds}"

    def find(self, names: Sequence[str], is_embedding: bool) -> Scheme | None:
        """The scheme that a module has if it is quantised. `names` are those by which a config may know the module."""
        for name in names:
            for enclosing in reversed(list(accumulate(name.split("."), "{}.{}".format))):
                if enclosing in self.named:
                    return self.named[enclosing]
        for pattern, scheme in self.patterns:
            if any(re.match(pattern, name) for name in names):
                return scheme
        return self.embedding if is_embedding else self.linear

    def skips(self, names: Sequence[str]) -> bool:
        return any(re.match(pattern, name) for pattern in self.skipped for name in names)
