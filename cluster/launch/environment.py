"""The settings of NCCL, RCCL and torch's NCCL backend, which go from the driver's environment to every rank."""

import os
from collections.abc import Mapping

_PREFIXES = ("NCCL_", "RCCL_", "TORCH_NCCL_")

# These identify one host or one communicator. With the driver's NCCL_HOSTID, NCCL would take all nodes for one.
_NEVER_SENT = ("NCCL_HOSTID", "NCCL_COMM_ID")
# These name a node's devices and files, which the node knows best.
_OF_A_NODE = (
    "NCCL_SOCKET_IFNAME",
    "NCCL_OOB_NET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_TOPO_FILE",
    "NCCL_GRAPH_FILE",
    "NCCL_CONF_FILE",
)


def nccl_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES) and name not in _NEVER_SENT}


def adopt_environment(variables: Mapping[str, str]) -> None:
    """Runs in a rank. The driver's values win, because ranks that differ in a setting like NCCL_ALGO can hang."""
    own = {name: os.environ[name] for name in _OF_A_NODE if name in os.environ}
    os.environ.update({**variables, **own})
