"""JAX compiles each operation for each shape, so it runs only the reference cases, each whole."""

import pytest

from tests.backends import BACKENDS

without_jax = pytest.mark.parametrize(
    "backend", [x for x in BACKENDS if x.library != "jax"], ids=str, indirect=True
)


def call(backend, function, *arrays, **options):
    """Call ``function(*arrays, **options)``, through ``jax.jit`` on JAX."""

    def bound(*arrays):
        return function(*arrays, **options)

    return (backend.module.jit(bound) if backend.library == "jax" else bound)(*arrays)
