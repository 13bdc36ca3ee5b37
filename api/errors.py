"""Errors in OpenAI's form."""

from typing import Any

from shoal.configs.errors import DiskFullError, FleetError, RefusedError, ShoalError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(ValueError):
    """An error that is sent to the client with an HTTP status.

    `param` names the field at fault, and `retry_after` is in seconds.
    """

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.retry_after = retry_after

    def body(self) -> dict[str, Any]:
        """Returns the JSON body of the error reply."""
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def to_api_error(error: ShoalError) -> ApiError:
    """Returns the reply to a control call that failed. A fault of the fleet's own is never blamed on the caller."""
    if isinstance(error, DiskFullError):
        return ApiError(str(error), 507, code="insufficient_storage")
    return ApiError(str(error), 503 if isinstance(error, FleetError) else 400)


def from_api_error(error: ApiError) -> ShoalError:
    """Returns the error that `to_api_error` would turn into that one, for passing it to the controller."""
    if error.status == 507:
        return DiskFullError(str(error))
    return FleetError(str(error)) if error.status >= 500 else RefusedError(str(error))


def quote_for_error(text: object) -> str:
    """Returns a client's text, shortened and quoted so that it is safe to put in a message."""
    shown = repr(text)
    return shown if len(shown) <= 120 else f"{shown[:120]}…"
