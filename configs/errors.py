"""The errors whose message is meant for a user. Each message is one line that names the cause."""

import contextlib
import errno
from collections.abc import Iterator


class ShoalError(Exception):
    """The base of the errors that are shown without a traceback."""


class StartupError(ShoalError):
    """Shoal cannot start, for a reason that the user can mend."""


class RefusedError(ShoalError):
    """A running fleet will not do what a caller asked, and the caller is at fault. Nothing has changed."""


class FleetError(ShoalError):
    """A running fleet could not do what a caller asked, through no fault of the caller's. Nothing has changed."""


class DiskFullError(FleetError):
    """A write failed because the disk or the user's quota is full."""


def first_line(error: Exception) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300]


def make_fleet_error(message: str, cause: BaseException) -> FleetError:
    """Returns the error for a fault of the fleet's: a DiskFullError if that is what its cause was."""
    is_out_of_space = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return DiskFullError(message) if is_out_of_space or isinstance(cause, DiskFullError) else FleetError(message)


@contextlib.contextmanager
def wrap_os_errors(failure: str) -> Iterator[None]:
    """Turns an OSError into a FleetError, whose message is `failure` and then the cause."""
    try:
        yield
    except OSError as error:
        raise make_fleet_error(f"{failure}: {error.strerror or str(error) or 'no answer'}", error) from None


@contextlib.contextmanager
def reraise_as(kind: type[ShoalError], prefix: str = "", only: type[ShoalError] = ShoalError) -> Iterator[None]:
    """Gives another class to an error of shared code, which cannot know who is at fault."""
    try:
        yield
    except only as error:
        raise kind(f"{prefix}{error}") from None
