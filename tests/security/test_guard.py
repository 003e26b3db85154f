"""The guard as a pure function: no address here is ever connected to."""

from ipaddress import ip_network

import pytest

from outbox.security.guard import literal_address, refusal

NOT_PUBLIC = {
    "private": "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fc00::1 fd00:ec2::254",
    "this host": "127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 ::1 :: [::1] 127.0.0.1.",
    "link": "169.254.169.254 168.63.129.16 fe80::1 fe80::1%eth0 fec0::1",
    "reserved": "192.0.0.192 192.0.2.1 198.18.0.1 240.0.0.1 255.255.255.255 2001:db8::1 3fff::1",
    "multicast": "224.0.0.1 239.1.1.1 ff02::1 ff0e::1",
    "numeric": "0 2130706433 0x7f000001 0X7F.1 017700000001 0177.0.0.1 127.1 10.1 0xa9fea9fe",
    "mapped": "::ffff:127.0.0.1 ::ffff:a00:1 ::127.0.0.1 ::ffff:0:10.0.0.1",
    "tunnelled": "64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 2002:7f00:1:: 2001:0:808:808::80ff:fffe",
}


@pytest.mark.parametrize("hosts", NOT_PUBLIC.values(), ids=NOT_PUBLIC)
def test_all_that_is_not_public_is_refused(hosts):
    assert [h for h in hosts.split() if "OUTBOX_ALLOW_NETWORKS" not in (refusal(h) or "")] == []


@pytest.mark.parametrize(
    "host", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
)
def test_public_addresses_pass(host):
    assert literal_address(host) is not None
    assert refusal(host) is None


def test_an_allowed_network_opens_only_itself():
    allowed = [ip_network("10.1.0.0/16"), ip_network("fd00::/64")]
    assert not any(refusal(h, allowed) for h in ("10.1.2.3", "::ffff:10.1.2.3", "fd00::5"))
    assert all(refusal(h, allowed) for h in ("10.2.0.1", "127.0.0.1", "fd01::5"))


@pytest.mark.parametrize("name", ["example.com", "1.example", "0xdeadbeef.example", "cafe"])
def test_a_name_is_no_address(name):
    assert literal_address(name) is None
