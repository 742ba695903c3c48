"""Parses the entries of a network allow-list, and decides what they allow. It never uses the network."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from .errors import InvalidValue

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
LOCALHOST = "localhost"
MAX_NAME_LENGTH = 253
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_][a-z0-9_-]{0,62}")
_SCHEME_PORTS = {"http": 80, "https": 443}
# Some versions of Python wrongly report these ranges as global.
_RESERVED = ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16")
_NAT64 = IPv6Network("64:ff9b::/96")  # Each of these leads to the IPv4 address at its end.
_IPV4_MAPPED = IPv6Network("::ffff:0:0/96")
DNS_PORT = 53
# Where cloud hosts serve their credentials. Several serve DNS there too.
CLOUD_NETWORKS = [
    ip_network("169.254.0.0/16"),  # Link-local: nearly every cloud.
    ip_network("fe80::/10"),  # Link-local: OpenStack.
    ip_network("fd00:ec2::/32"),  # AWS.
    ip_network("fd20:ce::254"),  # Google Cloud.
    ip_network("168.63.129.16"),  # Azure's WireServer.
    ip_network("fd00:c1::a9fe:a9fe"),  # Oracle Cloud.
    ip_network("192.0.0.192"),  # Oracle Cloud Classic.
    ip_network("100.100.100.200"),  # Alibaba Cloud.
    ip_network("100.96.0.96"),  # Volcengine.
    ip_network("fd00:42::42"),  # Scaleway.
    ip_network("fd00:a9fe:a9fe::1"),  # Akamai.
]


class HostRule(NamedTuple):
    """One entry of an allow-list. Without a port, it allows every port."""

    host: str | IPv4Network | IPv6Network  # A name may be `*`, or start with `*.`.
    port: int | None

    def __str__(self) -> str:
        host = self.host if isinstance(self.host, str) or self.host.num_addresses > 1 else self.host.network_address
        return str(host) if self.port is None else join_host_port(str(host), self.port)

    @property
    def loopback(self) -> list[str]:
        """The loopback addresses that this entry names, which must be reachable inside the sandbox too."""
        if isinstance(self.host, str):
            return ["127.0.0.1", "::1"] if self.host == LOCALHOST else []
        return [str(self.host.network_address)] if self.host.is_loopback else []


def join_host_port(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(value: str) -> tuple[str, int | None]:
    """Split `host[:port]`, or raise `ValueError`. The host is made lower case, without brackets or a final dot."""
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:]+))(?::([0-9]{1,5}))?", value)
    host, port = (match[1] or match[2], match[3]) if match else (value, None)
    if port is not None and not 0 < int(port) < 65536:
        raise ValueError
    return host.lower().removesuffix("."), None if port is None else int(port)


def parse_address(host: str) -> Address | None:
    """Parse an IP address, or return None. An IPv4-mapped IPv6 address is returned as IPv4."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def is_host_name(host: str) -> bool:
    return len(host) <= MAX_NAME_LENGTH and _NAME.fullmatch(host) is not None


def parse_rule(entry: str) -> HostRule:
    """Parse an entry of an allow-list: a host name, a wildcard, an address, a network or a URL without a path."""
    value, port_of_scheme = entry.strip(), None
    if url := re.fullmatch(r"(?i)(https?)://([^/]*)(/.*)?", value):
        value, port_of_scheme = url[2], _SCHEME_PORTS[url[1].lower()]
        if url[3] not in (None, "/") and "@" not in value:
            raise InvalidValue("only a whole host can be allowed, not a path", hint=f'Write "{value}"')
    if "@" in value:
        raise InvalidValue("a host cannot include a user or password", hint="Write only the host, such as example.org")
    try:
        host, port = split_host_port(value)
        rule = HostRule(_parse_host_pattern(host), port or port_of_scheme)
    except ValueError:
        raise InvalidValue(
            f'"{entry}" is not one host', hint="Write it like example.org, example.org:443, *.example.org or 10.0.0.0/8"
        ) from None
    if rule.loopback and (rule.port is None or "/" in str(rule)):
        raise InvalidValue(
            f'"{entry}" is this machine, where only single ports can be allowed',
            hint="Give one address and its port, such as 127.0.0.1:8000",
        )
    return rule


def parse_address_rule(entry: str) -> HostRule:
    """Parse an entry that must be an address or a network, with or without a port."""
    rule = parse_rule(entry)
    if isinstance(rule.host, str) or not _is_cloud_network(rule.host):
        raise InvalidValue(
            f'"{entry}" is not a link-local or cloud credential address, such as 169.254.169.254',
            hint="Other addresses are reachable by default. To allow only some hosts, use --allow-host",
        )
    return rule


def _parse_host_pattern(host: str) -> str | Network:
    if host == "*":
        return host
    if "/" in host or parse_address(host):
        return ip_network(parse_address(host) or host)
    star, name = ("*.", host[2:]) if host.startswith("*.") else ("", host)
    if not is_host_name(name := name if name.isascii() else name.encode("idna").decode()):
        raise ValueError
    return star + name


def _ipv6_ranges(network: Network) -> list[range]:
    """Return the IPv6 addresses, as numbers, that lead to a network."""
    prefixes = [int(_IPV4_MAPPED[0]), int(_NAT64[0])] if network.version == 4 else [0]
    return [range(prefix + int(network[0]), prefix + int(network[-1]) + 1) for prefix in prefixes]


def _is_cloud_network(network: Network) -> bool:
    """Whether a network lies wholly within one of CLOUD_NETWORKS."""
    span = _ipv6_ranges(network)[0]
    return any(span[0] in cloud and span[-1] in cloud for known in CLOUD_NETWORKS for cloud in _ipv6_ranges(known))


def is_public(address: Address) -> bool:
    if _is_cloud_network(ip_network(address)):
        return False
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in IPv6Network("2000::/3"):
            return False
    return address.is_global and not address.is_multicast and not any(address in ip_network(n) for n in _RESERVED)


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self.rules = [parse_rule(entry) for entry in entries]

    def allows_host(self, host: str, port: int) -> bool:
        """Whether a host is allowed. Call it before the DNS lookup, which itself sends data to the name's owner."""
        names = [rule.host for rule in self.rules if rule.port in (None, port) and isinstance(rule.host, str)]
        if address := parse_address(host):
            return self.lists_address(address, port) or ("*" in names and is_public(address))
        return is_host_name(host) and any(host.endswith(name[1:]) if name[0] == "*" else host == name for name in names)

    def lists_address(self, address: Address, port: int) -> bool:
        """Whether an entry names this address, or a network that contains it, for this port."""
        is_guarded = port != DNS_PORT and _is_cloud_network(ip_network(address))
        return any(
            str(address) in rule.loopback or (not isinstance(rule.host, str) and address in rule.host)
            for rule in (self._cloud_rules() if is_guarded else self.rules)
            if rule.port in (None, port)
        )

    def _cloud_rules(self) -> list[HostRule]:
        """Return the entries that list cloud credential addresses. A wider network, such as fc00::/7, does not."""
        return [rule for rule in self.rules if not isinstance(rule.host, str) and _is_cloud_network(rule.host)]

    def address_filter(self) -> list[str]:
        """Return the rules that keep an open network from the unlisted cloud addresses, for sandbox/wire.py."""
        allowed = [*self._cloud_rules(), *(HostRule(network, DNS_PORT) for network in CLOUD_NETWORKS)]
        refused = [HostRule(network, None) for network in CLOUD_NETWORKS]
        return [
            f"{is_refused} {span[0]} {span[-1]} {port or 0}"
            for is_refused, rules in enumerate((allowed, refused))
            for network, port in rules
            if not isinstance(network, str)
            for span in _ipv6_ranges(network)
        ]

    def allows_address(self, address: Address, port: int) -> bool:
        """Whether to connect to an address that an allowed name resolved to. A private one must be listed itself."""
        return is_public(address) or self.lists_address(address, port)
