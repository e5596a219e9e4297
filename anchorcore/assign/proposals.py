"""Objects propose anchors, and conflicts are settled: the second half of every top-k assigner."""

import math

from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, arange, get_namespace


class Proposals:
    """The anchors that objects ask for, as one list of ``L = G * k`` places for each image.

    The list is usually far shorter than the anchors, so the work stays on it until `spread`.

    Args:
        chosen: ``(..., G, k)``: each object's distinct anchors, and -1 in unused places.
        size: N, the number of anchors.

    Attributes:
        anchor: ``(..., L)``: `chosen`, flattened.
        contested: ``(..., L)``: `anchor` where several objects ask for it, and -1 elsewhere.
    """

    def __init__(self, chosen: Array, size: int) -> None:
        self._xp = xp = get_namespace(chosen)
        self._size, (self._objects, k) = size, chosen.shape[-2:]
        self.anchor = self.listed(chosen)
        self._proposer = xp.where(self.anchor >= 0, arange(self._objects * k, chosen) // k, -1)
        votes = primitives.scatter_reduce(xp.ones_like(self.anchor), self.anchor, size, "add", 0)
        self.contested = xp.where(primitives.gather_values(votes, self.anchor) > 1, self.anchor, -1)

    def listed(self, values: Array) -> Array:
        """Flatten ``(..., G, k)`` values to ``(..., L)``."""
        *batch, objects, k = values.shape
        return self._xp.reshape(values, (*batch, objects * k))

    def highest_bidder(self, bids: Array) -> Array:
        """Return a verdict for the object with the highest of ``(..., L)`` bids, lower first."""
        highest = primitives.gather_values(self.spread(bids, -math.inf), self.anchor)
        won = self._xp.where(bids == highest, self.anchor, -1)
        first = primitives.scatter_reduce(self._proposer, won, self._size, "min", self._objects)
        return primitives.gather_values(first, self.anchor, -1)

    def settle(self, verdict: Array) -> Array:
        """Return each place's object: its proposer or, if contested, that of `verdict`."""
        return self._xp.where(self.contested >= 0, verdict, self._proposer)

    def spread(self, values: Array, fill: float) -> Array:
        """Move ``(..., L)`` values, none below `fill`, to their ``(..., N)`` anchors."""
        return primitives.scatter_reduce(values, self.anchor, self._size, "max", fill)

    def results(self, owner: Array, quality: Array) -> tuple[Array, Array]:
        """Return a match's index and quality, given those of the places."""
        return self.spread(owner, -1), self.spread(quality, 0)
