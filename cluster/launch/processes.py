"""Ending a process, and knowing that it has gone. `ray.kill` does not wait, and a stopped process outlives it."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.005


class Process(NamedTuple):
    """Identifies a process, also among those that have its pid on another host, or later on this one."""

    space: str
    pid: int
    started: str

    @classmethod
    def own(cls) -> "Process":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        space = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
        return cls(space, os.getpid(), _read_stat(os.getpid())[19])

    @property
    def is_within_reach(self) -> bool:
        return self.space == Process.own().space

    @property
    def exists(self) -> bool:
        """A zombie holds nothing any more, unless other threads of it are still ending."""
        try:
            stat = _read_stat(self.pid)
        except OSError:
            return False
        return stat[19] == self.started and (stat[0], stat[17]) != ("Z", "1")


def end_processes(processes: Sequence[Process], timeout: float) -> bool:
    """Kills the processes that are on this host, and waits. Returns whether those have all gone."""
    deadline = time.monotonic() + timeout
    left = [process for process in processes if process.is_within_reach]
    while (left := [process for process in left if process.exists]) and time.monotonic() < deadline:
        for process in left:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    return not left


def session_members(session: int) -> list[Process]:
    """Orphans stay in their session, so this finds what a dead leader has left behind."""
    space, members = Process.own().space, []
    for pid in psutil.pids():
        with suppress(OSError):
            if (stat := _read_stat(pid))[3] == str(session):
                members.append(Process(space, pid, stat[19]))
    return members


def _read_stat(pid: int) -> list[str]:
    """The fields after the name: the state is at 0, the session at 3, the number of threads at 17, the start at 19."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
