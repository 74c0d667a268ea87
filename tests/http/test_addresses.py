"""IP address classification. These tests open no sockets."""

from ipaddress import ip_address

import pytest

from authz.http.addresses import get_rate_limit_key, is_public_address

SPECIAL_PURPOSE_ADDRESSES = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 169.254.169.254 172.16.0.1 172.31.255.255
    192.0.0.8 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 198.51.100.1 203.0.113.1 224.0.0.1
    240.0.0.1 255.255.255.255 168.63.129.16
    :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 64:ff9b::10.0.0.1 64:ff9b::169.254.169.254
    64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:a00:1::1 3fff::1 fc00::1 fd00:ec2::254 fe80::1
    fe80::1%eth0 fec0::1 ff02::1
"""


@pytest.mark.parametrize("address", SPECIAL_PURPOSE_ADDRESSES.split())
def test_special_purpose_address_is_not_public(address):
    assert not is_public_address(ip_address(address))


@pytest.mark.parametrize(
    "address", ["11.0.0.1", "172.32.0.1", "100.128.0.1", "2a00:1::1", "64:ff9b::11.0.0.1"]
)
def test_global_unicast_address_is_public(address):
    assert is_public_address(ip_address(address))


def test_rate_limit_key_is_ipv4_address_or_ipv6_subnet():
    assert get_rate_limit_key("2001:db8:1:2::1") == get_rate_limit_key("2001:db8:1:2:ffff::9")
    assert get_rate_limit_key("2001:db8:1:2::1") != get_rate_limit_key("2001:db8:1:3::1")
    assert (
        get_rate_limit_key("::ffff:192.0.2.1")
        == get_rate_limit_key("192.0.2.1")
        != get_rate_limit_key("::ffff:192.0.2.2")
    )
    assert get_rate_limit_key(None) == get_rate_limit_key("a socket")
