"""Greedy suppression from large array operations."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from anchorcore_backends.arrays import (
    Array,
    arange,
    copy_constant,
    full,
    get_namespace,
    is_traced,
    repeat_step,
    take_along,
    to_numpy,
)
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.index import fit_length, gather_rows, gather_values
from anchorcore_backends.engines.array.runtime import (
    call_formula,
    get_batch_size,
    get_tile_size,
    split_columns,
    split_range,
)
from anchorcore_backends.engines.array.select import sort_descending
from anchorcore_backends.results import CANDIDATE_PADDING, Candidates

_MAX_BLOCK_SIZE = 1024

#: Maps ``(B, K)`` indices of kept rows to a ``(B, K, L)`` mask of the rows that each suppresses.
type FindConflicts = Callable[[Array], Array]


def suppress_rows(
    rows: Array,
    scores: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
    min_score: float,
    limit: int,
    padded: bool,
) -> Array:
    """See `primitives.suppress_rows`."""
    xp = get_namespace(rows)
    usable = xp.all(xp.isfinite(rows), axis=2) & (scores > min_score) & (scores < math.inf)
    usable = xp.broadcast_to(usable, (get_batch_size(usable, labels), rows.shape[1]))
    order = sort_descending(xp.where(usable, scores, -math.inf))
    order = xp.where(gather_values(usable, order, False), order, -1)
    if is_traced(order) and not padded:
        raise ValueError("a result whose length depends on the data cannot be traced: use detect")
    kept = _suppress_in_order(rows, labels, order, formula, params, threshold, limit)
    return fit_length(kept, limit, -1) if padded else kept


def suppress_candidates(
    rows: Array,
    scores: Array,
    labels: Array,
    index: Array,
    formula: Formula,
    threshold: float,
    by_label: bool,
    limit: int,
) -> Candidates:
    """See `primitives.suppress_candidates`."""
    xp = get_namespace(rows)
    usable = xp.all(xp.isfinite(rows), axis=2) & (index >= 0)
    order = xp.where(usable, arange(index.shape[1], index), -1)
    groups = labels if by_label else None
    kept = _suppress_in_order(rows, groups, order, formula, (), threshold, limit)
    return gather_candidates(Candidates(rows, scores, labels, index), fit_length(kept, limit, -1))


def gather_candidates(
    candidates: Candidates, kept: Array, gather: Callable[..., Array] = gather_rows
) -> Candidates:
    """Take the candidates at the ``(B, K)`` positions `kept`, where -1 gives padding."""
    fields = zip(candidates[1:], CANDIDATE_PADDING[1:], strict=True)
    return Candidates(
        gather(candidates.rows, kept, CANDIDATE_PADDING.rows),
        *[gather(field[..., None], kept, fill)[..., 0] for field, fill in fields],
    )


def suppress_block(conflicts: Array, active: Array) -> Array:
    """Resolve one block on the host: row ``i``, if active, suppresses later ``conflicts[i]``."""
    conflicts, active = np.triu(conflicts, 1), active.copy()
    for row in np.flatnonzero(conflicts.any(axis=1) & active).tolist():
        if active[row]:
            np.greater(active, conflicts[row], out=active)
    return active


def stack_ragged(lists: Sequence[Array], length: int | None = None) -> Array:
    """Stack index lists on the host, padding with -1 to `length` or to the longest."""
    length = max(map(len, lists), default=0) if length is None else length
    result = np.full((len(lists), length), -1, np.int64)
    for row, items in zip(result, lists, strict=True):
        row[: len(items)] = items
    return result


def _suppress_in_order(
    rows: Array,
    labels: Array | None,
    order: Array,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
    limit: int,
) -> Array:
    """Visit the rows that `order` lists, skipping -1, and return at most `limit` kept indices."""
    if 0 in order.shape or limit == 0:
        return order[:, :0]
    max_overlap, *numbers = (full((), x, rows) for x in (threshold, *params))  # for traced loops

    def bind_rows(index: Array) -> FindConflicts:
        later_rows = gather_rows(rows, index, 0)[:, None, :, :]
        later_labels = None if labels is None else gather_values(labels, index, 0)[:, None, :]

        def find_conflicts(kept: Array) -> Array:
            kept_rows = gather_rows(rows, kept, 0)[:, :, None, :]
            pair = [split_columns(later_rows), split_columns(kept_rows)]
            overlapping = call_formula(formula, pair, numbers) > max_overlap
            conflicts = overlapping & (kept >= 0)[:, :, None]
            if labels is None:
                return conflicts
            return conflicts & (gather_values(labels, kept, 0)[:, :, None] == later_labels)

        return find_conflicts

    if is_traced(order):
        return _suppress_by_steps(order, bind_rows(order), limit)
    return _suppress_by_blocks(order, bind_rows, limit)


def _suppress_by_blocks(
    order: Array, bind_rows: Callable[[Array], FindConflicts], limit: int
) -> Array:
    """Compare a block of rows on the device, then resolve it on the host."""
    xp, image_count, tile_size = get_namespace(order), order.shape[0], get_tile_size(order)
    host_order = to_numpy(order)
    kept = [host_order[image, :0] for image in range(image_count)]
    block_size = max(64, min(_MAX_BLOCK_SIZE, math.isqrt(tile_size // image_count)))
    length = int(np.flatnonzero((host_order >= 0).any(axis=0)).max(initial=-1)) + 1
    for span in split_range(length, block_size):
        block, earlier = order[:, span], copy_constant(stack_ragged(kept), order)
        find_conflicts, suppressed = bind_rows(block), (block < 0)[:, None, :]
        for part in split_range(earlier.shape[1], tile_size // (image_count * block_size)):
            conflicts = find_conflicts(earlier[:, part])
            suppressed = suppressed | xp.any(conflicts, axis=1, keepdims=True)
        masks = to_numpy(xp.concat([suppressed, find_conflicts(block)], axis=1))
        for image in range(image_count):
            active = suppress_block(masks[image, 1:], ~masks[image, 0])
            kept[image] = np.concatenate([kept[image], host_order[image, span][active]])[:limit]
        if min(map(len, kept)) == limit:
            break
    return copy_constant(stack_ragged(kept), order)


def _suppress_by_steps(order: Array, find_conflicts: FindConflicts, step_count: int) -> Array:
    """Keep one row of each image per step. This reads no value, so it can be traced."""
    xp, positions = get_namespace(order), arange(step_count, order)

    def keep_next(pending: Array, kept: Array, position: Array) -> tuple[Array, Array, Array]:
        first = xp.argmax(xp.astype(pending >= 0, xp.int32), axis=1, keepdims=True)
        best = take_along(pending, first, 1)
        finished = find_conflicts(best)[:, 0, :] | (pending == best)
        kept = xp.where(positions == position, best, kept)
        return xp.where(finished, -1, pending), kept, position + 1

    padding = full((order.shape[0], step_count), -1, order)
    return repeat_step(step_count, keep_next, order, padding, full((), 0, order))[1]
