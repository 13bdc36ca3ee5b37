"""Who may call which route."""

import hashlib
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal.api.errors import ApiError
from shoal.configs.settings import Settings


class Auth:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._names = {"localhost", settings.host.lower(), socket.gethostname().lower()}
        listening = _address(settings.host)
        self._loopback = listening.is_loopback if listening else settings.host.lower() == "localhost"
        # By hash, so that the time that a look-up takes says nothing of any key.
        self._tenants = {hashlib.sha256(tenant.key.encode()).digest(): tenant.name for tenant in settings.tenants}

    def authorize_client(self, headers: Headers) -> str | None:
        """Gives the name of the tenant, if it is one."""
        settings = self._settings
        if not (settings.api_key or settings.tenants):
            return None
        tenant = self._tenants.get(hashlib.sha256(_token(headers)).digest())
        own = _bears(headers, settings.api_key) or _bears(headers, settings.admin_key)
        if not (tenant or own):
            raise ApiError("send the API key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")
        return tenant

    def has_admin_key(self, headers: Headers) -> bool:
        return _bears(headers, self._settings.admin_key)

    def authorize_operator(self, headers: Headers) -> None:
        settings = self._settings
        if settings.admin_key:
            if not _bears(headers, settings.admin_key):
                raise ApiError("send the admin key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")
            return
        self.authorize_client(headers)
        if not (self._loopback or settings.trust_network):
            raise ApiError(
                "off loopback, control routes need the server started with --admin-key or --trust-network", 403
            )
        # Any web page can make a browser call loopback: from its own origin, or under its own host
        # name once that resolves here.
        host = headers.get("host", "")
        same_origin = headers.get("origin", f"//{host}").partition("//")[2] == host
        if not same_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ApiError("without --admin-key, control routes refuse pages of another origin", 403)
        if not self._is_own(host):
            raise ApiError("without --admin-key, control routes refuse a Host that is not this server's", 403)

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        address = _address(name)
        return (address.is_loopback or not self._loopback) if address else name in self._names


def _token(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip().encode() if scheme.lower() == "bearer" else b""


def _bears(headers: Headers, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(_token(headers), key.encode())


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
