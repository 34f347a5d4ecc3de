"""Signs that a rank is still getting somewhere with its start, in code that cannot count its own progress."""

import resource
import sys
from contextlib import suppress

import psutil


def count_effort() -> int:
    """A number that changes while this process imports modules, reads from a disk, or has a compiler running.

    The process's own CPU time is left out, because a rank that waits for another may spin.
    """
    usage, seconds = resource.getrusage(resource.RUSAGE_SELF), 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += child.cpu_times().user
    return len(sys.modules) + usage.ru_inblock + usage.ru_majflt + int(seconds)
