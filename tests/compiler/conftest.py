import jax
import pytest

from mjx_catpol.compiler import record_kernels
from mjx_catpol.compiler.kernel import verification


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    """A kernel target. The host's kernels get the same check as a GPU's, to test that check."""
    if request.param == "host":
        monkeypatch.setattr(verification, "get_devices_to_verify", lambda _: jax.local_devices())
    return request.param


@pytest.fixture
def kernels():
    """The kernels that the test lowers. A fallback to XLA would pass every comparison."""
    with record_kernels() as recording:
        yield recording
