"""Options and names shared by the tests and by the examples in docstrings."""

import numpy as np
import pytest

import anchorcore as ac

# These have no doctests. CuPy may be missing, and ultralytics changes NumPy's print options.
collect_ignore = [
    "anchorcore/integrations",
    "backends/anchorcore_backends/frameworks/cupy.py",
    "backends/anchorcore_backends/frameworks/torchvision.py",
]


def pytest_addoption(parser):
    """Add the options that choose backends."""
    parser.addoption(
        "--require",
        default="",
        help="comma-separated backends that must be present: "
        "numpy, torch, strict, jax, cuda, cupy, numba",
    )
    parser.addoption(
        "--all-jax", action="store_true", help="run every parameter set on JAX, not only the first"
    )


@pytest.fixture(autouse=True, scope="session")
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(ac=ac, np=np)
