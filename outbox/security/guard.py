"""Decides which addresses a webhook may be sent to. Nothing here touches the network."""

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

_NUMERIC = re.compile(r"(0x[0-9a-f]*|[0-9]+)(\.(0x[0-9a-f]*|[0-9]+)){0,3}", re.IGNORECASE)
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Reserved ranges that `is_global` passes in some Python releases, and Azure's host agent.
_NOT_PUBLIC = (
    IPv4Network("192.0.0.0/24"),
    IPv4Network("192.88.99.0/24"),
    IPv4Network("168.63.129.16/32"),
    IPv6Network("2001::/23"),  # holds Teredo
    IPv6Network("2002::/16"),  # 6to4
    IPv6Network("3fff::/20"),
)


def literal_address(host: str) -> Address | None:
    """The address that `host` spells, also as `2130706433` or `0x7f.1`. None for a name."""
    host = host.strip("[]").rstrip(".")
    try:
        if _NUMERIC.fullmatch(host):
            return IPv4Address(socket.inet_aton(host))
        return ip_address(host)
    except (OSError, ValueError):
        return None


def is_allowed(address: Address, allow_networks: Networks = ()) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped is not None:
            address = address.ipv4_mapped
        elif address in _NAT64:
            # On an IPv6-only network every IPv4 receiver has such an address.
            address = IPv4Address(address.packed[-4:])
    return any(address in network for network in allow_networks) or _is_public(address)


def refusal(host: str, allow_networks: Networks = ()) -> str | None:
    """Why `host` may not be used, if it spells an address. A name is checked once resolved."""
    address = literal_address(host)
    if address is None or is_allowed(address, allow_networks):
        return None
    return (
        f"{address} is not a public address: to send to it, "
        "add its network to OUTBOX_ALLOW_NETWORKS"
    )


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return (
        address.is_global
        and not address.is_multicast
        and not any(address in network for network in _NOT_PUBLIC)
    )
