"""Gives a primitive's arrays exactly one batch axis, and its results the caller's axes again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore_backends.arrays import Array, get_namespace
from anchorcore_backends.dispatch import Restore, select_engine
from anchorcore_backends.engines.protocol import Engine


class Batch(NamedTuple):
    """The caller's batch axes, and the conversion back to the caller's library."""

    shape: tuple[int, ...]
    convert: Restore | None

    def restore(self, x: Array | None) -> Array:
        """Return an engine's result as the caller expects it. None stays None."""
        if x is None:
            return None
        if not self.shape:
            x = x[0, ...]
        elif len(self.shape) > 1:
            x = get_namespace(x).reshape(x, (*self.shape, *x.shape[1:]))
        return x if self.convert is None else self.convert(x)


def prepare_batch(
    arrays: Sequence[Any], ranks: Sequence[int], *, differentiable: bool = False
) -> tuple[Engine, list[Any], Batch]:
    """Select the engine, and flatten the leading axes. `ranks` counts each array's other axes."""
    engine, arrays, convert = select_engine(arrays, differentiable=differentiable)
    shape: tuple[int, ...] = ()
    batched = []
    for position, x in enumerate(arrays):
        if x is not None:
            if x.ndim == ranks[position]:
                x = x[None, ...]
            elif (leading := tuple(x.shape[: -ranks[position]])) != shape:
                shape = np.broadcast_shapes(shape, leading) if shape else leading
        batched.append(x)
    if len(shape) > 1 or shape == (0,):
        batched = [_flatten_batch(x, rank, shape) for x, rank in zip(batched, ranks, strict=True)]
    return engine, batched, Batch(shape, convert)


def _flatten_batch(x: Any, rank: int, batch_shape: tuple[int, ...]) -> Any:
    if x is None:
        return None
    xp, core_shape, image_count = get_namespace(x), x.shape[-rank:], math.prod(batch_shape)
    if image_count and math.prod(x.shape[:-rank]) == 1:  # shared by all images, and never copied
        return xp.reshape(x, (1, *core_shape))
    return xp.reshape(xp.broadcast_to(x, (*batch_shape, *core_shape)), (image_count, *core_shape))
