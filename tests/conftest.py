import functools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import anchorcore as ac
from tests.backends import BACKENDS, ENGINES, Backend, is_present

os.environ.setdefault("JAX_ENABLE_X64", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# JAX compiles every operation for every shape, and that is most of its tests' time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a seed makes no input simpler
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=500)
settings.load_profile("quick")


def pytest_configure(config):
    for name in filter(None, config.getoption("--require").split(",")):
        if name not in (*ENGINES, "numba") or not is_present(name):
            raise pytest.UsageError(f"the backend {name!r} is required, but is not present")


@pytest.hookimpl(tryfirst=True)  # before the selection by marks
def pytest_collection_modifyitems(config, items):
    """Mark JAX and Triton's interpreter as slow, and keep each test's first JAX parameter set.

    JAX runs the array engine's code, which the other libraries test on every parameter set.
    """
    selected, deselected, seen = [], [], set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend = parameters.get("backend")
        is_jax = backend == Backend("jax", "array")
        if is_jax or backend == Backend("torch", "triton"):
            item.add_marker(pytest.mark.slow)
        if is_jax and item.function in seen and not config.getoption("--all-jax"):
            deselected.append(item)
            continue
        selected.append(item)
        if is_jax:
            seen.add(item.function)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Run the test on every library that is present, under each engine that applies."""
    with ac.engine(request.param.engine):
        yield request.param


@pytest.fixture(scope="session")
def reference():
    """Load established libraries' outputs by file name, as in ``reference("anchors")``."""
    directory = Path(__file__).parent / "reference"
    return functools.cache(lambda name: dict(np.load(directory / f"{name}.npz")))


@pytest.fixture(scope="session")
def data():
    """The directory of real labels and detector outputs, which is not part of the repository."""
    if not (directory := os.environ.get("ANCHORCORE_DATA")):
        pytest.skip("set ANCHORCORE_DATA to a directory of real data")
    return Path(directory)
