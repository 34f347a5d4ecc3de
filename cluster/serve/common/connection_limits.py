"""How many connections a server may have, so that the driver keeps the file descriptors that recovery needs."""

import resource
from dataclasses import dataclass

import psutil

from shardstep.cluster.serve.common.fairness import Quota

HEADER_SECONDS = 10.0
"""A connection has this long for its TLS handshake and its first request's headers, or HTTP/2's settings."""
IDLE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close first.
_RESERVED, _RESERVED_A_WORKER = 128, 4
_MIN_CONNECTIONS = 16


@dataclass(frozen=True)
class ConnectionLimits:
    grpc: int
    http: int

    @classmethod
    def of_this_process(cls, num_workers: int, has_http: bool) -> "ConnectionLimits":
        """HTTP gets more, since each of its open requests takes a connection."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = limit - psutil.Process().num_fds() - _RESERVED - _RESERVED_A_WORKER * num_workers
        http = spare * 3 // 4 if has_http else 0
        return cls(max(spare - http, _MIN_CONNECTIONS), max(http, _MIN_CONNECTIONS))


def busy_connections(limit: int, num_keys: int) -> Quota:
    """Calls may not take all of a port's connections, so that a health check or another key always finds one."""
    advice = "Try again later, or raise the server's limit of open files (ulimit -n)."
    return Quota(limit * 7 // 8, num_keys, "connections with open calls", advice)
