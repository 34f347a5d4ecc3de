"""Proxy variables are for other hosts. A proxy that is asked for loopback would reach its own, and see the API key."""

import ipaddress
import re
from urllib.parse import urlsplit


def is_loopback(address: str) -> bool:
    """Of a URL, or a gRPC target such as `host:port`, `dns:///host:port` or `ipv4:host:port`. No name is looked up."""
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
