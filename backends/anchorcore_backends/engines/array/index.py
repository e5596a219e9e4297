"""Gather and scatter along the second axis, where index -1 means none."""

from anchorcore_backends.arrays import Array, Reduction, arange, full, get_namespace, scatter_into
from anchorcore_backends.engines.array.runtime import get_batch_size


def gather_rows(table: Array, index: Array, fill: float) -> Array:
    """See `primitives.gather_rows`."""
    xp, (count, size, width) = get_namespace(table), table.shape
    shape = (get_batch_size(table, index), index.shape[1], width)
    if size == 0:
        return full(shape, fill, table)
    found = (index >= 0) & (index < size)
    place = xp.where(found, index, 0) + arange(count, index)[:, None] * size
    rows = xp.take(xp.reshape(table, (count * size, width)), xp.reshape(place, (-1,)), axis=0)
    return xp.where(found[..., None], xp.reshape(rows, shape), full((), fill, table))


def gather_values(table: Array, index: Array, fill: float) -> Array:
    """See `primitives.gather_values`."""
    return gather_rows(table[..., None], index, fill)[..., 0]


def scatter_reduce(
    values: Array, index: Array, size: int, reduction: Reduction, start: float
) -> Array:
    """See `primitives.scatter_reduce`.

    Each image has one spare place, which takes what is left out.
    """
    xp, count = get_namespace(values), get_batch_size(values, index)
    place = xp.where(index >= 0, index, size) + arange(count, index)[:, None] * (size + 1)
    place, values = (xp.reshape(x, (-1,)) for x in xp.broadcast_arrays(place, values))
    result = scatter_into(full([count * (size + 1)], start, values), place, values, reduction)
    return xp.reshape(result, (count, size + 1))[:, :size]


def fit_length(x: Array, length: int, fill: float) -> Array:
    """Cut or pad the last axis to `length`."""
    missing = length - x.shape[-1]
    if missing <= 0:
        return x[..., :length]
    return get_namespace(x).concat([x, full((*x.shape[:-1], missing), fill, x)], axis=-1)
