import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def lapack(x64):
    """A GPU's libraries take other pivots, and treat zeros and NaNs otherwise."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
