import pytest

import anchorcore as ac
from tests.backends import is_present


@pytest.fixture(params=["array", "numba"] if is_present("numba") else ["array"])
def host_engine(request):
    """Run the test on each engine of the host-only primitives."""
    with ac.engine(request.param):
        yield request.param
