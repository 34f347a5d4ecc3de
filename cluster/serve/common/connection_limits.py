"""How many connections a server may have, and for how long. The driver must keep file descriptors for recovery."""

import resource

import psutil

from shardstep.cluster.serve.common.fairness import KeyBudget

HEADER_SECONDS = 10.0  # For the TLS handshake and the first request's headers, or HTTP/2's settings.
UPLOAD_SECONDS = 30.0  # For a gRPC message to arrive, or the next part of an HTTP body.
IDLE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close first.
STALLED_READER_SECONDS = 300.0  # A client that reads nothing for this long is dropped, to free its answer.
_RESERVED_DESCRIPTORS, _RESERVED_PER_WORKER = 128, 4
_MIN_CONNECTIONS = 16


def max_connections(num_workers: int, has_http: bool) -> tuple[int, int]:
    """For gRPC and for HTTP. HTTP gets more, since each of its open requests takes a connection."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = limit - psutil.Process().num_fds() - _RESERVED_DESCRIPTORS - _RESERVED_PER_WORKER * num_workers
    http = spare * 3 // 4 if has_http else 0
    return max(spare - http, _MIN_CONNECTIONS), max(http, _MIN_CONNECTIONS)


def connection_budget(limit: int, num_keys: int) -> KeyBudget:
    """Calls may not take all of a port's connections, so that a health check or another key always finds one."""
    advice = "Try again later, or raise the server's limit of open files (ulimit -n)."
    return KeyBudget(limit * 7 // 8, num_keys, "connections with open calls", advice)
