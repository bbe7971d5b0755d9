"""Which addresses a client may make the router connect to."""

import ipaddress
from ipaddress import IPv4Address, IPv6Address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` lets these through, in some versions of Python or in all.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # Azure's channel to the host.
            "192.0.0.0/24",  # Protocol assignments.
            "192.88.99.0/24",  # 6to4 relays.
            "2001::/23",  # Protocol assignments, and Teredo's tunnels.
            "2002::/16",  # 6to4's tunnels.
            "3fff::/20",  # Documentation.
        ),
    )
)


def is_public(text: str) -> bool:
    """Whether it is an internet address in standard notation. One that wraps an IPv4 address is judged by that."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(int(address) & 0xFFFFFFFF)
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _NOT_PUBLIC)
