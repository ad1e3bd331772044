"""Which hosts and addresses commands may reach."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

_NAME = re.compile(r"(\*\.)?[a-z\d_]([a-z\d_.-]{0,251}[a-z\d])?|\*")
_LINK_LOCAL = [ip_network(it) for it in ("169.254.0.0/16", "fe80::/10", "fd00:ec2::/32", "100.100.100.200/32")]
_PRIVATE = (
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.168.0.0/16 224.0.0.0/3 "
    "::/96 fc00::/7 fec0::/10 ff00::/8"
)
_PRIVATE_NETWORKS = [ip_network(it) for it in _PRIVATE.split()]
_CARRIES_IPV4 = [ip_network(it) for it in ("::ffff:0:0/96", "64:ff9b::/96")]
Address = IPv4Address | IPv6Address


@lru_cache(maxsize=1024)
def split_host(text: str) -> tuple[str, int | None]:
    """The name and any port of `example.com:443`, `*.example.com` or `[::1]:80`, or `ValueError`."""
    text = text.strip().lower()
    if address_in(text):
        return str(address_in(text)), None
    try:
        parts = urlsplit(f"//{text}")
        name, port = (parts.hostname or "").removesuffix(".").encode("idna").decode(), parts.port
        is_valid = parts.netloc == text and "@" not in text and bool(address_in(name) or _NAME.fullmatch(name))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"{text[:100]!r} is no host. Write it like example.com, *.example.com or localhost:5432")
    return str(address_in(name) or name), port


@lru_cache(maxsize=1024)
def address_in(text: str) -> Address | None:
    """The address that a name spells, as IPv4 if it carries one."""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return IPv4Address(int(address) & 0xFFFFFFFF) if any(address in it for it in _CARRIES_IPV4) else address


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := address_in(host)) and address.is_loopback)


def is_link_local(host: str) -> bool:
    """Whether it is such an address as clouds serve their credentials at."""
    return bool((address := address_in(host)) and any(address in network for network in _LINK_LOCAL))


def is_private(host: str) -> bool:
    """Whether an address is this machine's, or on a network that the internet can't reach."""
    if (address := address_in(host)) is None:
        return host == "localhost"
    if is_link_local(host) or any(address in network for network in _PRIVATE_NETWORKS):
        return True
    with suppress(OSError), socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
        probe.bind((str(address), 0))
        return True
    return False


def is_listed(host: str, port: int, patterns: Iterable[str]) -> bool:
    """Whether a pattern allows the host. A private address must be named exactly, and `localhost` names loopback."""
    for name, only_port in map(split_host, patterns):
        fits = name == host or (is_loopback(name) and host in ("localhost", "127.0.0.1", "::1"))
        fits = fits or (name.startswith("*") and host.endswith(name[1:]) and not is_private(host))
        if fits and only_port in (None, port):
            return True
    return False
