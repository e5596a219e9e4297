"""What the primitives take and return besides plain arrays. An index of -1 means none."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorcore_backends.arrays import Array

#: Which of the rows that attain a column's maximum it marks.
type Marking = Literal["all", "first"] | None


class MappedRows(NamedTuple):
    """A map whose result a search computes where it reads it. See `primitives.defer_map`."""

    formula: Callable[..., Any]
    row_count: int  # the first so many operands are rows, and the others are values
    operands: tuple[Any, ...]
    shape: tuple[int, ...]  # of the loop: (n,) or (B, n)


class Lookup(NamedTuple):
    """Gives the pair ``(i, j)`` one more value: ``table[..., i, keys[..., j]]``.

    A column whose key is outside the table is never chosen.
    """

    table: Array  # (..., N, C), floats
    keys: Array  # (..., M), integers


class BestColumns(NamedTuple):
    """The largest value of each row, and the first column that has it."""

    value: Array  # (..., N); the formula's outside value where the index is -1
    index: Array  # (..., N)


class BestPairs(NamedTuple):
    """The largest value of each row and column, and the first place that has it."""

    row_value: Array  # (..., N); the formula's outside value where the index is -1
    row_index: Array  # (..., N)
    column_value: Array  # (..., M)
    column_index: Array  # (..., M)
    marked_column: Array | None  # (..., N): the last column that marks the row


class TopK(NamedTuple):
    """The `k` largest values of each column, largest first."""

    values: Array  # (..., M, k); the formula's outside value where the index is -1
    index: Array  # (..., M, k)


class Resolution(NamedTuple):
    """Each row's one column."""

    row_index: Array  # (..., N)
    row_score: Array  # (..., N); 0 where the index is -1
    column_maxima: Array  # (..., M, 2): the highest priority and score among a column's rows, or 0


class Pairs(NamedTuple):
    """Chosen pairs, ordered by `first`, then `second`."""

    first: Array  # (P,): rows of the first set
    second: Array  # (P,): rows of the second set
    values: Array  # (P,)


class Candidates(NamedTuple):
    """Scored rows, best first. Padding comes last: index and label -1, and zeros otherwise."""

    rows: Array  # (..., L, K)
    scores: Array  # (..., L)
    labels: Array  # (..., L)
    index: Array  # (..., L)


class Assignment(NamedTuple):
    """One-to-one pairs of rows and columns, indexed from both sides."""

    column_of_row: Array  # (..., G)
    row_of_column: Array  # (..., Q)


class Segments(NamedTuple):
    """Items in groups: segment ``s`` is ``index[offsets[s]:offsets[s + 1]]``."""

    index: Array  # (N,)
    offsets: Array  # (S + 1,)


class SegmentPairs(NamedTuple):
    """The pairs of each query, largest value first."""

    offsets: Array  # (N + 1,): query i has the pairs from offsets[i] to offsets[i + 1]
    target: Array  # (P,): rows of the targets
    values: Array  # (P,)


class GreedyMatches(NamedTuple):
    """The outcome of greedy matching, as bit masks."""

    matched: Array  # (V,): the visited query took a pair
    preferred: Array  # (V,): it took a preferred pair
    assigned: Array  # (P,): the query took this pair


class TiledBlock(NamedTuple):
    """R shifted copies of a pattern: point ``(r, m)`` is ``pattern[m] + shifts[r, m % P]``."""

    pattern: Array  # (M, 2) in NumPy, with M a multiple of P
    shifts: Array  # (R, P, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """The blocks of several results, all in one float dtype. Callers cache it."""

    results: tuple[tuple[TiledBlock, ...], ...]

    @functools.cached_property
    def table(self) -> Array:
        """``(V, 2)``: the pattern and then the shifts of every block, for one upload."""
        return np.concatenate(
            [x.reshape(-1, 2) for r in self.results for block in r for x in block]
        )

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of points in each result."""
        return [sum(len(x.pattern) * len(x.shifts) for x in blocks) for blocks in self.results]


#: The value of each field of `Candidates` in the padding.
CANDIDATE_PADDING = Candidates(0, 0, -1, -1)
