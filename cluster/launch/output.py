"""What a rank has printed. NCCL and a native crash explain themselves only there."""

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_TAIL_BYTES = 32 << 10
_MAX_LINES, _MAX_LINE_LENGTH = 40, 300
_LINE_BUFFERED = 1  # C's _IOLBF.
# A crash prints dozens of these, which would push its cause out of the last lines.
_UNNAMED_FRAME = re.compile(r"\(unknown\) +\(unknown\)$|^frame #\d+: <unknown function>|^Extension modules: ")


class OutputFile(NamedTuple):
    path: str
    start: int
    """What lies before this offset was printed by the launcher."""


def find_own_output() -> tuple[OutputFile, ...]:
    """The files to which this process's standard output and standard error go, if they go to files."""
    libc = ctypes.CDLL(None)
    # NCCL prints through C's stdout, whose buffer a crash would discard.
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
    paths = dict.fromkeys(os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2))
    return tuple(OutputFile(path, os.path.getsize(path)) for path in paths if os.path.isfile(path))


def read_last_lines(files: Sequence[OutputFile]) -> list[str]:
    """Runs on the rank's node. Control characters are escaped, since a logits processor may print a user's text."""
    lines: list[str] = []
    for path, start in files:
        with suppress(OSError), open(path, "rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            printed = file.read(_TAIL_BYTES).decode(errors="backslashreplace").split("\n")
            lines += [line for line in printed if line.strip() and not _UNNAMED_FRAME.search(line)][-_MAX_LINES:]
    return ["".join(map(_escape, line[:_MAX_LINE_LENGTH])) for line in lines]


def quote_output(rank: int, lines: Sequence[str]) -> str:
    """Each line gets a prefix, so that none can pass for a line of the log."""
    return f"\nThe last output of rank {rank}:" + "".join(f"\n  | {line}" for line in lines)


def _escape(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()
