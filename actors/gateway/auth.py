"""Checks API keys, and decides who may call the client routes and the control routes."""

import hashlib
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal.api.errors import ApiError
from shoal.configs.settings import Settings


class Auth:
    """Authorizes requests by their headers, as the server's keys and listening address require."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host_names = {"localhost", settings.host.lower(), socket.gethostname().lower()}
        listen_address = _parse_ip_address(settings.host)
        self._is_on_loopback = listen_address.is_loopback if listen_address else settings.host.lower() == "localhost"
        # Tenants are looked up by their key's hash, so that the time of a look-up reveals nothing about any key.
        self._tenants = {hashlib.sha256(tenant.key.encode()).digest(): tenant.name for tenant in settings.tenants}

    def authorize_client(self, headers: Headers) -> str | None:
        """Returns the caller's tenant name, or None for the operator or a server without keys.

        Raises a 401 if the key is missing or wrong.
        """
        settings = self._settings
        if not (settings.api_key or settings.tenants):
            return None
        tenant = self._tenants.get(hashlib.sha256(_bearer_token(headers)).digest())
        is_operator = _has_key(headers, settings.api_key) or _has_key(headers, settings.admin_key)
        if not (tenant or is_operator):
            raise ApiError("send the API key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")
        return tenant

    def has_admin_key(self, headers: Headers) -> bool:
        """Returns whether the request carries the admin key."""
        return _has_key(headers, self._settings.admin_key)

    def authorize_operator(self, headers: Headers) -> None:
        """Raises a 401 or 403 unless the caller may use the control routes.

        If the server has an admin key, that is required. Otherwise the server must listen on loopback or trust its
        network, and the request must not come from another site's web page.
        """
        settings = self._settings
        if settings.admin_key:
            if not _has_key(headers, settings.admin_key):
                raise ApiError("send the admin key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")
            return
        self.authorize_client(headers)
        if not (self._is_on_loopback or settings.trust_network):
            raise ApiError(
                "off loopback, control routes need the server started with --admin-key or --trust-network", 403
            )
        # Any web page can make a browser call loopback: from its own origin, or under its own host
        # name once that resolves here.
        host = headers.get("host", "")
        same_origin = headers.get("origin", f"//{host}").partition("//")[2] == host
        if not same_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ApiError("without --admin-key, control routes refuse pages of another origin", 403)
        if not (self._names_this_server(host) or _posts_to_any_address(headers)):
            raise ApiError("without --admin-key, control routes refuse a Host that is not this server's", 403)

    def _names_this_server(self, host: str) -> bool:
        """Returns whether a Host header names this server. Any IP address does, unless the server is on loopback."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        address = _parse_ip_address(name)
        if address:
            return address.is_loopback or not self._is_on_loopback
        return name in self._host_names


def _posts_to_any_address(headers: Headers) -> bool:
    """Returns whether a request has a body and is addressed to 0.0.0.0, which is TRL's default host.

    A page can have a browser send a GET to that address with nothing that tells of its origin, but not a body.
    """
    return headers.get("host", "").partition(":")[0] == "0.0.0.0" and "content-length" in headers


def _bearer_token(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip().encode() if scheme.lower() == "bearer" else b""


def _has_key(headers: Headers, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(_bearer_token(headers), key.encode())


def _parse_ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
