"""Which addresses `web_fetch` and a sandbox's proxy may connect to."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import trio

from subagents.errors import ConfigError

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_NAT64 = IPv6Network("64:ff9b::/96")
# Not public, whatever `is_global` says: Azure's host agent, and a range that old Pythons miss.
_INTERNAL = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"))


def parse_networks(written: Sequence[str]) -> list[Network]:
    try:
        return [ip_network(network.strip(), strict=False) for network in written]
    except ValueError as error:
        raise ConfigError(f"tools.web.fetch.allowNetworks: {error}, such as 10.0.0.0/8") from None


async def resolve(host: str) -> list[Address]:
    found = await trio.socket.getaddrinfo(host, None, type=trio.socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def is_allowed(address: Address, besides_public: Sequence[Network]) -> bool:
    address = _destination(address)
    if any(address in network for network in besides_public):
        return True
    if isinstance(address, IPv6Address) and address.is_site_local:
        return False
    special = address.is_multicast or address.is_reserved
    return address.is_global and not special and not any(address in net for net in _INTERNAL)


def _destination(address: Address) -> Address:
    """The IPv4 address that an IPv6 one only wraps."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
