"""The errors whose message is meant for a user. Each message is one line that names the cause."""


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
