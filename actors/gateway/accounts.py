"""What each API key has spent, and may spend."""

import math
import time

from shoal.actors.policies.queueing import TokenQuota
from shoal.api.errors import ApiError
from shoal.configs.settings import Tenant


class TenantAccount:
    """With no tenant, it is that of the operator's own keys, which has no limits."""

    def __init__(self, tenant: Tenant | None = None) -> None:
        self.name, self.weight = (tenant.name, tenant.weight) if tenant else ("", 1.0)
        self.num_unreported_tokens = 0  # tokens that the other gateways have not been told of
        self._best_priority = tenant.priority if tenant else -(2**63)
        self._limit = tenant.tokens_per_minute if tenant else None
        self._quota = TokenQuota(self._limit, time.monotonic()) if self._limit else None

    def clamp_priority(self, asked: int) -> int:
        return max(asked, self._best_priority)

    def scope_cache_salt(self, asked: str) -> str:
        """Tenants share no cached prefix, since a hit would tell one what another has sent."""
        return f"{len(self.name)}:{self.name}{asked}"

    def check_quota(self) -> None:
        if self._quota and (wait := math.ceil(self._quota.wait_seconds(time.monotonic()))):
            message = f"this key has used its {self._limit} tokens a minute; try again in {wait} s"
            raise ApiError(message, 429, code="quota_exceeded", retry_after=wait)

    def charge_tokens(self, tokens: int, here: bool = True) -> None:
        """A negative number is a refund."""
        if self._quota:
            self._quota.spend(tokens, time.monotonic())
            self.num_unreported_tokens += tokens * here
