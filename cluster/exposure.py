"""Says what a fleet's settings leave open to anyone on the network."""

import ipaddress

from shoal.configs.settings import Settings

_REMEDY = "since there is no api-key; set one, or $SHOAL_API_KEY"


def open_port_warnings(settings: Settings, address: str) -> list[str]:
    """Returns a warning for each port that needs no key. `address` is the one that the HTTP port is bound to."""
    if settings.api_key or settings.tenants:
        return []
    warnings = []
    if not ipaddress.ip_address(address).is_loopback:
        warnings.append(_open_http(f"port {settings.port} of {settings.host}", settings))
    if settings.grpc_port:
        where = f"gRPC port {settings.grpc_port}, on any interface,"
        warnings.append(f"warning: anyone who can reach {where} can call the models, {_REMEDY}")
    return warnings


def open_proxy_warning(settings: Settings) -> str | None:
    """Returns the warning for a fleet behind Serve's proxy, if it needs no key."""
    return None if settings.api_key or settings.tenants else _open_http("Serve's proxy", settings)


def _open_http(where: str, settings: Settings) -> str:
    controls = settings.trust_network and not settings.admin_key
    what = "call the models, replace their weights and control the fleet" if controls else "call the models"
    return f"warning: anyone who can reach {where} can {what}, {_REMEDY}"
