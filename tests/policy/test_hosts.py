import random
from ipaddress import ip_address

import pytest

from supervisor.errors import UsageError
from supervisor.policy.hosts import AllowList, is_public, parse_address, parse_rule
from supervisor.policy.load import validate_layer


@pytest.mark.parametrize(
    ("entry", "normal"),
    [
        (" Example.ORG. ", "example.org"),
        ("https://example.org/", "example.org:443"),
        ("http://example.org:8080", "example.org:8080"),
        ("*.Example.org:443", "*.example.org:443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("[FD00::0005]:80", "[fd00::5]:80"),
        ("fd00::/8", "fd00::/8"),
        ("10.0.0.0/8:443", "10.0.0.0/8:443"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
    ],
)
def test_entry_is_normalised(entry, normal):
    assert str(parse_rule(entry)) == str(parse_rule(normal)) == normal


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *((entry, "is not one host") for entry in ("a.org,b.org", "a.org:0", "a.org:70000", "a.*.org", "*a.org")),
        *((entry, "is not one host") for entry in ("a b", "a.org/x", "10.0.0.1/8", "0x7f.1", "2130706433", "a" * 64)),
        ("https://example.org/simple", 'Write "example.org"'),
        ("https://me:hunter2@example.org/x", "cannot include a user or password"),
        *((entry, "one address and its port") for entry in ("localhost", "127.0.0.1", "127.0.0.0/8:80")),
    ],
)
def test_an_entry_that_cannot_be_enforced_is_refused(entry, message):
    with pytest.raises(UsageError, match=message) as refused:
        validate_layer({"network": {"allow": [entry]}}, "")
    assert "hunter2" not in str(refused.value)


def test_random_entry_is_refused_or_round_trips():
    rng, parts, parsed = random.Random(9), ["a", "*", ".", ":", "::", "[", "]", "/", "8", "10.0.0.0", "é", "%"], 0
    for _ in range(5000):
        try:
            rule = parse_rule("".join(rng.choices(parts, k=rng.randint(1, 6))))
        except ValueError:
            continue
        parsed += 1
        assert parse_rule(str(rule)) == rule
    assert parsed > 100


def test_a_list_allows_only_its_own_names_and_ports():
    allowed = AllowList(["a.example", "*.b.example:443", "10.0.0.0/8:80"])
    expected = [("a.example", 22), ("x.b.example", 443), ("y.x.b.example", 443), ("10.2.3.4", 80)]
    denied = [("xa.example", 80), ("x.a.example", 80), ("a.example.org", 80), ("b.example", 443), ("xb.example", 443)]
    denied += [("x.b.example", 80), ("10.2.3.4", 81), ("11.2.3.4", 80), ("c.example/.b.example", 443)]
    assert [target for target in expected + denied if allowed.allows_host(*target)] == expected


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.1.1.1 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 192.0.0.100 224.0.0.1 255.255.255.255
    :: ::1 fe80::1 fd00::1 fec0::1 ff02::1
    ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1:: 2001::1""".split(),  # noqa: SIM905
)
def test_an_address_that_is_not_public_must_be_listed_itself(address):
    anywhere = AllowList(["*"])
    assert not anywhere.allows_host(address, 80)
    assert not anywhere.allows_address(parse_address(address), 80)
    listed = AllowList([f"[{address}]:80"])
    assert (listed.allows_address(parse_address(address), 80), listed.allows_address(parse_address(address), 81)) == (
        1,
        0,
    )


def test_public_addresses_are_public():
    assert all(is_public(ip_address(address)) for address in ("11.0.0.1", "2a00::1", "64:ff9b::11.0.0.1"))
