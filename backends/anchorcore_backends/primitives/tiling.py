"""Large regular arrays from small tables on the host."""

from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import select_engine
from anchorcore_backends.results import Tiling


def expand_tiling(tiling: Tiling, like: Array) -> list[Array]:
    """Return each result's ``(size, 2)`` points, computed on the device of `like`."""
    engine, (like,), restore = select_engine((like,))
    results = engine.expand_tiling(tiling, like)
    return results if restore is None else list(map(restore, results))
