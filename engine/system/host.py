"""The memory and cores that this process may use, container limits included."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


def free_memory(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> int:
    """Bytes that can be taken before the host or any enclosing cgroup runs out. Cached files count as free."""
    free = psutil.virtual_memory().available
    for folder in _cgroups("memory", root, membership):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _words(folder / limit_file), _words(folder / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                files = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                free = min(free, int(limit[0]) - int(usage[0]) + files)
    return max(free, 0)


def usable_cores(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu", root, membership):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def reserve(num_bytes: int) -> mmap.mmap:
    """Zeroed memory that costs nothing until it is written, in huge pages where the kernel has them."""
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def return_freed_memory() -> None:
    """Give freed heap memory back to the system. glibc would keep it, and packing weights frees a lot."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2. In a container only the top one may exist."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
