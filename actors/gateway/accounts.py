"""Tracks the tokens that each tenant has used, and applies its limits."""

import math
import time

from shoal.actors.policies.queueing import TokenQuota
from shoal.api.errors import ApiError
from shoal.configs.settings import Tenant


class TenantAccount:
    """Holds a tenant's quota, queue weight and best priority. The operator's account has no tenant and no limits."""

    def __init__(self, tenant: Tenant | None = None) -> None:
        self.name, self.weight = (tenant.name, tenant.weight) if tenant else ("", 1.0)
        self.num_unreported_tokens = 0  # tokens charged here since the last heartbeat
        self._best_priority = tenant.priority if tenant else -(2**63)
        self._tokens_per_minute = tenant.tokens_per_minute if tenant else None
        self._quota = TokenQuota(self._tokens_per_minute, time.monotonic()) if self._tokens_per_minute else None

    def clamp_priority(self, requested: int) -> int:
        """Returns the requested priority, limited to the best that the tenant may use. Lower numbers go first."""
        return max(requested, self._best_priority)

    def scope_cache_salt(self, requested: str) -> str:
        """Returns a cache salt that is private to the tenant, since a cache hit would reveal what another had sent."""
        return f"{len(self.name)}:{self.name}{requested}"

    def check_quota(self) -> None:
        """Raises a 429 if the tenant has used up its tokens per minute."""
        if not self._quota:
            return
        wait_seconds = math.ceil(self._quota.wait_seconds(time.monotonic()))
        if wait_seconds:
            message = f"this key has used its {self._tokens_per_minute} tokens a minute; try again in {wait_seconds} s"
            raise ApiError(message, 429, code="quota_exceeded", retry_after=wait_seconds)

    def charge_tokens(self, tokens: int, here: bool = True) -> None:
        """Charges tokens to the quota. A negative number is a refund.

        Tokens that were used at this gateway are also reported to the other gateways, through the next heartbeat.
        """
        if self._quota:
            self._quota.spend(tokens, time.monotonic())
            if here:
                self.num_unreported_tokens += tokens
