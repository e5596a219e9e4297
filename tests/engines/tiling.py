"""Small tiles, so that small inputs reach the engines' code for several tiles."""

import sys

import anchorcore_backends.engines.numpy  # noqa: F401  (must be loaded to be patched)


def patch_tile_size(monkeypatch, pair_count):
    """Set the array and NumPy engines' tile size. Return a list that logs each query of it."""
    queries = []

    def get_tile_size(like):
        queries.append(like)
        return pair_count

    for name, module in list(sys.modules.items()):
        if name.startswith("anchorcore_backends.") and hasattr(module, "get_tile_size"):
            monkeypatch.setattr(module, "get_tile_size", get_tile_size)
    return queries
