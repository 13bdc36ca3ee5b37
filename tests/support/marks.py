import pytest


def long(*values, id=None):
    """One case of a test, left to `make test-long`."""
    return pytest.param(*values, id=id, marks=pytest.mark.long)


def exhaustive(*values, id=None):
    """One case of a test that other cases resemble, left to `make test-exhaustive`."""
    return pytest.param(*values, id=id, marks=[pytest.mark.long, pytest.mark.exhaustive])
