"""Customers choose these URLs, so a send must not reach into our own network."""

import ipaddress
import socket
from collections.abc import Callable

import httpx
from django.conf import settings

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class ForbiddenURL(Exception):
    pass


def look_up(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def checked_address(url: httpx.URL, resolve: Callable[[str], list[str]] = look_up) -> str:
    """The address to connect to. Looking the name up again would allow it to change."""
    if url.userinfo:
        raise ForbiddenURL("the URL contains credentials")
    if url.host in settings.WEBHOOK_TRUSTED_HOSTS and url.scheme in ("http", "https"):
        return url.host
    if url.scheme != "https" or not url.host:
        raise ForbiddenURL("the URL is not HTTPS")
    addresses = resolve(url.raw_host.decode())
    if not all(map(_is_public, addresses)):
        raise ForbiddenURL(f"{url.host} has a private address")
    return addresses[0]


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):  # it may wrap an IPv4 address
        translated = ipaddress.IPv4Address(address.packed[12:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)
