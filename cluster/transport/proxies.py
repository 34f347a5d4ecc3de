"""Keeps loopback traffic away from proxies. A proxy would connect to its own loopback, and would see the API key."""

import ipaddress
import re
from urllib.parse import urlsplit


def is_loopback(address: str) -> bool:
    """Takes a URL or a gRPC target, such as `host:port`, `dns:///host:port` or `ipv4:host:port`. It uses no DNS."""
    authority = re.sub(r"^(dns:(//[^/]*/)?|ipv[46]:/*|\w+://)", "", address.strip())
    try:
        host = (urlsplit(f"//{authority}").hostname or "").rstrip(".")
        if host.rpartition(".")[2] == "localhost":
            return True
        ip = ipaddress.ip_address(host)
    except ValueError:
        return False
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified  # A server on 0.0.0.0 logs that as its address.


def grpc_proxy_options(address: str) -> tuple[tuple[str, int], ...]:
    return (("grpc.enable_http_proxy", 0),) if is_loopback(address) else ()
