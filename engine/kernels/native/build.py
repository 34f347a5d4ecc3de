"""Compiling the C++ sources for this CPU. The library is cached on disk, so a host compiles it only once."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from shardstep.engine.errors import EngineError

SOURCES = Path(__file__).parent / "csrc"
# Exact results rest on the compiler's leaving float arithmetic as it is written: never add -ffast-math.
_FLAGS = "-std=c++17 -O3 -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden -fPIC -shared -pthread"


class BuildError(EngineError):
    pass


@dataclass(frozen=True)
class Variant:
    name: str
    features: tuple[str, ...]
    """What the CPU must have, as /proc/cpuinfo names it."""
    lanes: int
    registers: int
    has_bf16_dot: bool = False

    @property
    def flags(self) -> list[str]:
        shape = [f"-DLANES={self.lanes}", f"-DREGISTERS={self.registers}", f"-DBF16_DOT={self.has_bf16_dot:d}"]
        return shape + [_ARM_FLAGS.get(feature, f"-m{feature.replace('_', '')}") for feature in self.features]


_ARM_FLAGS = {"asimddp": "-march=armv8.2-a+dotprod"}
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
VARIANTS = (
    Variant("avx512_bf16", (*_AVX512, "avx512_vnni", "avx512_bf16"), lanes=16, registers=32, has_bf16_dot=True),
    Variant("avx512_vnni", (*_AVX512, "avx512_vnni"), lanes=16, registers=32),
    Variant("avx512", _AVX512, lanes=16, registers=32),
    Variant("avx_vnni", (*_AVX2, "avx_vnni"), lanes=8, registers=16),
    Variant("avx2", _AVX2, lanes=8, registers=16),
    Variant("arm_dotprod", ("asimddp",), lanes=4, registers=32),
    Variant("portable", (), lanes=4, registers=32 if platform.machine() == "aarch64" else 16),
)


def runnable_variants() -> list[Variant]:
    """The variants that this CPU can run, fastest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [variant for variant in VARIANTS if features.issuperset(variant.features)]


def build(variant: Variant) -> Path:
    """Returns the library's path. It compiles only if no intact one matches the sources, compiler and variant."""
    command = [*_find_compiler(), *_FLAGS.split(), *variant.flags]
    sources = sorted(SOURCES.iterdir())
    identity = [*command, platform.machine(), _run([*command, "--version"]), *(path.read_text() for path in sources)]
    library = _cache_folder() / f"{variant.name}-{xxh3_64_hexdigest(repr(identity).encode())}.so"
    if _is_intact(library):
        return library
    with FileLock(library.with_suffix(".lock")):
        if not _is_intact(library):
            # One translation unit parses the headers once; the rename keeps half-written files from being loaded.
            unit = "".join(f'#include "{path.name}"\n' for path in sources if path.suffix == ".cpp")
            partial = library.with_suffix(".partial")
            _run([*command, f"-I{SOURCES}", "-x", "c++", "-", "-o", str(partial)], unit)
            library.with_suffix(".digest").write_bytes(xxh3_64_digest(partial.read_bytes()))
            partial.replace(library)
    return library


def _is_intact(library: Path) -> bool:
    """Loading a library that a crash or a full disk has cut short would kill the process."""
    try:
        return library.with_suffix(".digest").read_bytes() == xxh3_64_digest(library.read_bytes())
    except OSError:
        return False


def _find_compiler() -> list[str]:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX", "").strip() else [["c++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"there is no C++ compiler (looked for {' and '.join(command[0] for command in candidates)})")


def _cache_folder() -> Path:
    from platformdirs import user_cache_path  # A GPU rank builds nothing, and so need not have it.

    folder = user_cache_path("shardstep") / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="shardstep-kernels-"))  # A read-only home costs a build at each start.
    return folder


def _run(command: list[str], source: str = "") -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}")
    return done.stdout
