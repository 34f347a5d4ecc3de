"""Importing what a rank needs, before the process knows which rank it will be. Nothing here touches a GPU."""

import gc
import os
from contextlib import suppress
from importlib import import_module

_MODULES = ("shardstep.worker.session", "shardstep.engine.kernels.native.kernels")


def import_rank_modules() -> None:
    gc.disable()  # Garbage collections would take a tenth of the time, and find nothing.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Else numpy starts a thread for each core. A rank sets torch's.
    for name in _MODULES:
        with suppress(Exception):  # The rank meets the same error if it needs the module, and then reports it.
            import_module(name)
