"""Every use of a name that Ray does not publish: its private modules, settings, files and programs.

Any release of Ray may change these, so pyproject.toml admits only the releases that the tests have run with. Importing
this module does not import Ray.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from shardstep.engine.system.host import usable_cores

logger = logging.getLogger(__name__)

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else Ray binds every interface, and finds its address by way of DNS.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
VITAL_PROGRAMS = ("gcs_server", "raylet")
"""Ray cannot work without these, and does not restart them. The raylet exits when one of its agents does."""
WORKING_DIR_COPY = "/runtime_resources/working_dir_files/"
"""Part of the path to which Ray unpacks a job's working directory."""
OBJECT_STORE_BYTES = 80 << 20  # Near Ray's minimum: nothing of ours goes through it.
QUIET_CLUSTER = {"enable_worker_prestart": False, "enable_metrics_collection": False, "worker_niceness": 0}

_EMBEDDED_CONFIG = QUIET_CLUSTER | {
    "prestart_worker_first_driver": False,
    "task_events_report_interval_ms": 0,
    "memory_monitor_refresh_ms": 0,  # The cache has its own budget.
}
_IDLE_AGENT = "/bin/sh -c cat agent"  # The raylet insists on a dashboard agent. This one ends with the raylet's pipe.
_WORKER_SCRIPT = "default_worker.py"
_FOREVER_SECONDS = 10**8
_LEAVE_SECONDS = 2.0
_INLINE_BYTES = 256 << 20  # Far above the largest tokeniser, and half of Ray's limit on a message.


def start_local_ray(folder: Path, worker_prefix: Sequence[str]) -> str:
    """Starts a Ray of one node that keeps its files in the folder, and returns its address.

    Call `use_private_home` first. `worker_prefix` goes before the worker's script in each worker's command line.
    """
    pass_for_minimal_install()
    _start_only_what_ranks_need(worker_prefix)
    import ray

    ray.init(
        address="local",
        num_cpus=usable_cores(),  # Ray's own count heeds neither affinity nor the quota of an enclosing cgroup.
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=str(folder),
        _system_config=_EMBEDDED_CONFIG,
    )
    return str(ray.get_runtime_context().gcs_address)


def _start_only_what_ranks_need(worker_prefix: Sequence[str]) -> None:
    """Leaves out the dashboard, its agent and the monitors, which serve nobody here.

    Each of them takes half a second or more to start, and stalls a step whenever it wakes.
    """
    from ray._private import node, services

    for name in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(node.Node, name, lambda *_, **__: None)
    start_process, script = services.start_ray_process, Path(services.__file__).with_name("workers") / _WORKER_SCRIPT
    quote = subprocess.list2cmdline  # As Ray writes the commands that the raylet is to run.

    def change(argument: str) -> str:
        flag, _, value = argument.partition("=")
        if flag == "--python_worker_command":
            return f"{flag}={value.replace(quote([script]), quote([*worker_prefix, script]))}"
        return f"{flag}={_IDLE_AGENT}" if flag == "--dashboard_agent_command" else argument

    def start(command: list[str], process_type: str, *arguments: Any, **named: Any) -> Any:
        if process_type == "raylet":
            _declare_no_agent_ports(dict(each.partition("=")[::2] for each in command))
            command = list(map(change, command))
        return start_process(command, process_type, *arguments, **named)

    services.start_ray_process = start


def _declare_no_agent_ports(raylet_flags: Mapping[str, str]) -> None:
    """The raylet waits for its dashboard agent to write these files. -1 is what that writes for a port it lacks."""
    raylet: Any = import_module("ray._raylet")
    for name in (
        raylet.METRICS_AGENT_PORT_NAME,
        raylet.METRICS_EXPORT_PORT_NAME,
        raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ):
        raylet.persist_port(raylet_flags["--session_dir"], raylet_flags["--node_id"], name, -1)


def import_worker_modules() -> None:
    """Those that a worker would import as it starts, or at its first call."""
    for name in ("ray._private.workers.default_worker", "ray._common.pydantic_compat", "ray.dag.compiled_dag_node"):
        import_module(name)
    import_module(f"{__package__}.actor")


def reread_settings() -> None:
    """Ray reads its RAY_* variables when it is imported."""
    from ray._raylet import Config  # type: ignore[attr-defined]

    Config.initialize("")


def use_private_home(folder: Path) -> None:
    """Without this file in its HOME, Ray asks the cloud metadata addresses, even with usage statistics off."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)


def pass_for_minimal_install() -> None:
    """The agents of the nodes that this process starts afterwards load no servers, reporters or exporters."""
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]


def is_ray_worker() -> bool:
    """Whether this process runs an actor or tasks, and so is not a job's driver."""
    from ray._private import worker

    return bool(worker.global_worker.mode == worker.WORKER_MODE)


def available_resources() -> list[dict[str, float]]:
    """For each node. Ray's public function gives only the sum."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


@contextmanager
def reaching_embedded_ray(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets this process up to use the embedded Ray's token, and loopback alone."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    with ExitStack() as undo:
        forget_token = AuthenticationTokenLoader.instance().reset_cache
        undo.callback(forget_token)
        undo.enter_context(_environment(variables))
        forget_token()
        # Ray read its variable when it was imported, which the user's own code may have done long ago.
        undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        yield


@contextmanager
def joined_as_driver(address: str | None) -> Iterator[None]:
    """`ray.init` and `ray.shutdown`, with settings under which the death of Ray does not end this process."""
    import ray
    from ray._raylet import Config  # type: ignore[attr-defined]

    survival = {
        # Ray ends a process that has not reached the GCS for this long.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(_FOREVER_SECONDS),
        # It ends one whose raylet has died. Without a pid to look at, it thinks so of any child of init or systemd.
        "RAY_RAYLET_PID": str(os.getpid()),
        # It ends one that writes to the object store of a dead raylet. Arguments up to this size bypass the store.
        "RAY_max_direct_call_object_size": str(_INLINE_BYTES),
        "RAY_task_rpc_inlined_bytes_limit": str(_INLINE_BYTES),
    }
    with ExitStack() as undo:
        read_settings = Config.initialize
        undo.callback(read_settings, "")
        with _environment(survival):  # Not for longer, or this process's children would inherit them.
            read_settings("")
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        # Ray would print that a rank has died, whatever `log_to_driver` says, and among the results on stdout.
        worker: Any = sys.modules["ray._private.worker"]
        undo.callback(setattr, worker, "print_to_stdstream", worker.print_to_stdstream)
        worker.print_to_stdstream = lambda data, ignore_prefix: logger.debug("Ray: %s", " ".join(data["lines"]))
        undo.callback(_shut_down, worker.global_worker)
        yield


@contextmanager
def before_shutdown(callback: Callable[[], None]) -> Iterator[None]:
    """Runs the callback when anyone calls `ray.shutdown`, while Ray still works."""
    worker: Any = sys.modules["ray._private.worker"]
    disconnect = worker.disconnect

    def call_and_disconnect(*arguments: Any, **named: Any) -> None:
        callback()
        disconnect(*arguments, **named)

    worker.disconnect = call_and_disconnect
    try:
        yield
    finally:
        worker.disconnect = disconnect


def _shut_down(worker: Any) -> None:
    """`ray.shutdown` takes leave of the GCS with no deadline, and so never returns if the GCS hangs or is cut off."""
    import ray

    for name in ("gcs_error_subscriber", "gcs_log_subscriber"):
        closing = threading.Thread(target=getattr(worker, name).close, daemon=True)
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no thread at exit.
            closing.start()  # A second `close`, which is Ray's own, returns at once.
            closing.join(_LEAVE_SECONDS)
    ray.shutdown()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
