"""Compiles every loop ahead of time, for container images."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numba
import numpy as np

from anchorcore_backends.engines.numba import cache
from anchorcore_backends.engines.numba.runtime import Loop


def list_loops() -> dict[str, Loop]:
    """Return the engine's loops by name. Importing the engine imports all of their modules."""
    modules = [x for name, x in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    return {x.name: x for module in modules for x in vars(module).values() if isinstance(x, Loop)}


def prepare_image_directory() -> Path:
    """Create the cache directory that all users of this installation read, and return it."""
    directory = cache.PACKAGE_DIRECTORY
    if numba.config.CACHE_DIR:
        (directory,) = cache.list_cache_directories()
    cache.prepare_directory(directory)
    return directory


def compile_loops(dtypes: Sequence[str], directory: Path) -> Iterator[str]:
    """Store each loop for each of `dtypes` in `directory`. Yield each one's name afterwards."""
    for name, loop in sorted(list_loops().items()):
        # Only the gather loop also runs on integers, such as labels.
        integer_dtypes = ["int64"] if name.startswith("index.gather") else []
        for dtype in (*dtypes, *integer_dtypes):
            loop.store_in_cache(np.dtype(dtype), directory)
            yield f"{name} ({dtype})"
