"""A spatial order from array sorts."""

from anchorcore_backends.arrays import Array, arange, get_namespace


def compute_strip_order(x: Array, y: Array, strip_size: int, groups: Array | None = None) -> Array:
    """Order ``(N,)`` points by group, then in strips of `strip_size` along x, then along y."""
    xp, count = get_namespace(x), x.shape[0]
    order, positions = xp.argsort(x, stable=False), arange(count, x)
    strips = positions // strip_size
    if groups is not None:  # a strip ends with its group
        order = xp.take(order, xp.argsort(xp.take(groups, order), stable=True))
        ordered = xp.take(groups, order)
        changes = ordered != xp.concat([ordered[:1], ordered[:-1]])
        strips = strips + xp.cumulative_sum(xp.astype(changes, strips.dtype))
    by_y = xp.argsort(xp.take(y, order), stable=False)
    by_strip = xp.argsort(xp.take(strips, by_y) * count + positions, stable=False)
    return xp.take(order, xp.take(by_y, by_strip))
