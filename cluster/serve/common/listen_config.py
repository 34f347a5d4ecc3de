"""Where a server listens, and whom it lets in."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.serve.common.keys import Keys
from shardstep.cluster.transport.tls import Tls

_BACKLOG = 1 << 14
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+])(:[0-9]+)?")  # As a browser sends it.


@dataclass(frozen=True)
class ListenConfig:
    host: str = "127.0.0.1"
    port: int = 0
    http_port: int | None = None
    tls: Tls = field(default_factory=Tls)
    keys: Keys = field(default_factory=Keys)
    cors_origins: tuple[str, ...] = ()

    def check(self) -> str | None:
        """Finds a taken port before the model loads. Returns a warning if the server will be exposed."""
        if self.tls.ca and not self.tls.cert:
            raise InvalidOption("--tls-client-ca needs --tls-cert and --tls-key.")
        if self.port and self.port == self.http_port:
            raise InvalidOption(f"gRPC and HTTP cannot share the port {self.port}.")
        if self.cors_origins and self.http_port is None:
            raise InvalidOption("--cors-origin needs --http-port.")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InvalidOption(
                    f"--cors-origin must be * or an origin in lower case and without a path, such as "
                    f"http://localhost:3000, not {origin!r}."
                )
        for port in {self.port, self.port if self.http_port is None else self.http_port}:
            with self.listen(port) as listener:
                is_local = ipaddress.ip_address(listener.getsockname()[0].partition("%")[0]).is_loopback
        risks = [] if self.keys or self.tls.ca else ["without API keys, so anyone who can reach it can use it"]
        risks += [] if self.tls.cert else ["without TLS, so what is sent can be read on the way"]
        return None if is_local or not risks else f"Listening on {self.host} {', and '.join(risks)}."

    def listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            is_dual = self.host == "::" and socket.has_dualstack_ipv6()  # gRPC takes IPv4 on :: too.
            return socket.create_server((self.host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual)
        except OSError as error:
            raise ShardstepError(f"Cannot listen on {self.address(port)}: {error.strerror}.") from None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
