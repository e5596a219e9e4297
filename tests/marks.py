"""Marks that narrow the `backend` fixture."""

import pytest

from tests.backends import BACKENDS, ENGINES


def only_on(*libraries):
    """Return a mark that runs a test only on the backends of `libraries`."""
    backends = [backend for backend in BACKENDS if backend.library in libraries]
    return pytest.mark.parametrize("backend", backends, ids=str, indirect=True)


#: JAX compiles every operation for every shape, so it runs only each function's main tests.
not_on_jax = only_on(*ENGINES.keys() - {"jax"})
