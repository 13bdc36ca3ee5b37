"""The error that the controller and a trainer group's receiver both raise. Importing it does not load torch."""

from shoal.configs.errors import RefusedError


class TrainerGroupLostError(RefusedError):
    """A trainer's broadcast group can no longer be used, and the trainer must make a new one."""
