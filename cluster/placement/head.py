"""The program that holds an embedded Ray: `python -m shardstep.cluster.placement.head FOLDER`.

It prints Ray's address, and at the first byte or the end of its input it kills all that it has started. The end comes
even if the driver is killed, whereas a Ray started inside the driver leaves agents behind for a minute. A process of
its own also spares the driver the private HOME, and starts while the driver loads the tokeniser.
"""

import ctypes
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_BYTES = 80 << 20  # Near Ray's minimum: nothing of ours goes through it.
_IDLE_HELPERS = ("log_monitor.py", "monitor.py", "dashboard.py")
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,
    "memory_monitor_refresh_ms": 0,  # The cache has its own budget.
}


def main(folder: Path) -> NoReturn:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    threading.Thread(target=_end_with_driver, args=(folder,), daemon=True).start()
    # Without this file in its HOME, Ray asks the cloud metadata addresses, even with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)
    # Ray then takes its install for a minimal one, and its agent loads no servers, reporters or exporters.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    try:
        import ray

        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(folder),
            _system_config=_SYSTEM_CONFIG,
        )
        _end_idle_helpers()
        print("address", ray.get_runtime_context().gcs_address, flush=True)
        threading.Event().wait()
    except Exception as error:
        print("error", *f"{type(error).__name__}: {error}".split(), flush=True)
    finally:
        _end(folder)


def _end_idle_helpers() -> None:
    """They serve nobody here, and each time one wakes it stalls a step: about 1% of the speed on two cores."""
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if any(Path(argument).name in _IDLE_HELPERS for argument in process.cmdline()):
                process.kill()


def _end_with_driver(folder: Path) -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    _end(folder)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _end(folder: Path) -> NoReturn:
    end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
