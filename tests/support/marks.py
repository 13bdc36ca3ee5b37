import pytest


def long(*values, id=None):
    """One case of a test, left to `make test-long`."""
    return pytest.param(*values, id=id, marks=pytest.mark.long)
