"""Selection without a sort: compact the largest values of each row, then count their ranks."""

import triton.language as tl

from anchorcore_backends.arrays import Array, get_namespace
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.triton.ranking import (
    MAX_RANKED,
    RANK_BLOCK,
    SCAN_BLOCK,
    compact_largest,
    compute_ranks,
)
from anchorcore_backends.engines.triton.runtime import (
    INTERPRETED,
    Kernel,
    allocate_array,
    count_blocks,
    create_view,
    jit_helper,
    planned,
)
from anchorcore_backends.results import Candidates

_ROW_BLOCK = 512 if INTERPRETED else 64


@planned
def mark_largest(values: Array, counts: Array | None, count: int) -> Array:
    """See `primitives.mark_largest`."""
    shape = get_batch_size(values, counts), values.shape[1]
    marked = allocate_array(shape, values, "bool")
    buffers = allocate_array(shape, values), allocate_array(shape, values, "int64")
    arguments = marked, create_view(values), create_view(counts), count, shape[1], *buffers
    _mark_largest(shape[0] if shape[1] else 0, *arguments, block=SCAN_BLOCK, warps=16)
    return marked


@planned
def mark_nth_true(mask: Array, ranks: Array) -> Array:
    """See `primitives.mark_nth_true`."""
    shape = get_batch_size(mask, ranks), mask.shape[1]
    marked, index = allocate_array(shape, mask), allocate_array(shape, ranks)
    arguments = marked, create_view(mask), create_view(ranks), shape[1], ranks.shape[1], index
    _mark_nth_true(shape[0] if shape[1] else 0, *arguments, block=SCAN_BLOCK, warps=16)
    return marked


def select_candidates(
    rows: Array,
    scores: Array,
    weights: Array | None,
    thresholds: Array | None,
    threshold: float,
    every_label: bool,
    limit: int | None,
    padded: bool,
) -> Candidates:
    """See `primitives.select_candidates`. The length suffices for every possible candidate."""
    capacity = scores.shape[1] * (scores.shape[2] if every_label else 1)
    length = capacity if limit is None else limit if padded else min(limit, capacity)
    arguments = rows, scores, weights, thresholds, threshold, every_label
    if min(length, capacity) <= MAX_RANKED:
        return Candidates(*_select_by_rank(*arguments, length))
    keys, *best_labels = _plan_keys(*arguments)
    order = get_namespace(keys).argsort(keys, axis=1, descending=True, stable=True)
    labels = best_labels[0] if best_labels else None
    return Candidates(*_select_by_order(rows, keys, labels, order, scores.shape[2], length))


def _compute_keys(
    rows: Array,
    scores: Array,
    weights: Array | None,
    thresholds: Array | None,
    threshold: float,
    every_label: bool,
) -> tuple[Array, ...]:
    """Return each candidate's score, or -inf if it does not pass, then any best labels."""
    image_count, row_count, class_count = scores.shape
    keys = allocate_array((image_count, row_count * (class_count if every_label else 1)), scores)
    labels = None if every_label else allocate_array(keys.shape, scores, "int64")
    inputs = [create_view(x) for x in (rows, scores, weights, thresholds)]
    program_count = image_count * count_blocks(row_count, _ROW_BLOCK)
    arguments = keys, labels, *inputs, threshold, row_count, class_count
    _score_candidates(program_count, *arguments, width=rows.shape[3], block=_ROW_BLOCK)
    return (keys,) if labels is None else (keys, labels)


_plan_keys = planned(_compute_keys)


@planned
def _select_by_rank(
    rows: Array,
    scores: Array,
    weights: Array | None,
    thresholds: Array | None,
    threshold: float,
    every_label: bool,
    length: int,
) -> tuple[Array, ...]:
    keys, *best_labels = _compute_keys(rows, scores, weights, thresholds, threshold, every_label)
    values, order = allocate_array(keys.shape, keys), allocate_array(keys.shape, keys, "int64")
    counts, (image_count, capacity) = allocate_array(keys.shape[:1], keys, "int64"), keys.shape
    arguments = counts, keys, length, capacity, values, order
    _compact_candidates(image_count, *arguments, block=SCAN_BLOCK, warps=16)
    labels = best_labels[0] if best_labels else None
    return _write_candidates(rows, values, labels, order, counts, scores.shape[2], length)


@planned
def _select_by_order(
    rows: Array, keys: Array, labels: Array | None, order: Array, class_count: int, length: int
) -> tuple[Array, ...]:
    return _write_candidates(rows, keys, labels, order, None, class_count, length)


def _write_candidates(
    rows: Array,
    keys: Array,
    labels: Array | None,
    order: Array,
    counts: Array | None,
    class_count: int,
    length: int,
) -> tuple[Array, ...]:
    (image_count, capacity), width = keys.shape, rows.shape[3]
    outputs = allocate_candidates(rows, length)
    inputs = create_view(rows), keys, labels, create_view(order), counts
    program_count = image_count * count_blocks(length, RANK_BLOCK)
    arguments = *outputs, *inputs, class_count, capacity, length
    _gather_candidates(program_count, *arguments, width=width, block=RANK_BLOCK)
    return outputs


def allocate_candidates(rows: Array, length: int) -> tuple[Array, ...]:
    """Allocate the fields of `Candidates` with this `length`, for the images of `rows`."""
    shape = rows.shape[0], length
    floats = allocate_array((*shape, rows.shape[-1]), rows), allocate_array(shape, rows)
    return *floats, allocate_array(shape, rows, "int64"), allocate_array(shape, rows, "int64")


@Kernel
def _mark_largest(
    marked: tl.tensor,
    values: tl.tuple,
    counts: tl.tuple,
    count: tl.tensor,
    size: tl.tensor,
    value_buffer: tl.tensor,
    index_buffer: tl.tensor,
    block: tl.constexpr,
) -> None:
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    if counts is not None:
        count = tl.load(counts[0] + image * counts[1])
    marked, index = marked + image * size, index_buffer + image * size
    for first in range(0, size, block):
        tl.store(marked + first + lanes, tl.zeros((block,), tl.int1), first + lanes < size)
    source, selected = values[0] + image * values[1], value_buffer + image * size
    total = compact_largest(source, values[2], size, count, selected, index, block)
    for first in range(0, total, block):
        mask = first + lanes < total
        tl.store(marked + tl.load(index + first + lanes, mask, 0), mask, mask)


@Kernel
def _mark_nth_true(
    marked: tl.tensor,
    mask: tl.tuple,
    ranks: tl.tuple,
    size: tl.tensor,
    rank_count: tl.tensor,
    index_buffer: tl.tensor,
    block: tl.constexpr,
) -> None:
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block).to(tl.int64)
    marked, index, total = marked + image * size, index_buffer + image * size, image * 0
    for first in range(0, size, block):
        positions = first + lanes
        ones = tl.load(mask[0] + image * mask[1] + positions * mask[2], positions < size, 0)
        ones = ones.to(tl.int32)
        tl.store(index + total + tl.cumsum(ones, 0) - 1, positions, ones != 0)
        tl.store(marked + positions, tl.zeros((block,), tl.int1), positions < size)
        total += tl.sum(ones, 0)
    tl.debug_barrier()
    for first in range(0, rank_count, block):
        source = ranks[0] + image * ranks[1] + (first + lanes) * ranks[2]
        rank = tl.load(source, first + lanes < rank_count, -1)
        found = (rank >= 0) & (rank < total)
        tl.store(marked + tl.load(index + rank, found, 0), found, found)


@Kernel
def _score_candidates(
    keys: tl.tensor,
    best_labels: tl.tensor,
    rows: tl.tuple,
    scores: tl.tuple,
    weights: tl.tuple,
    thresholds: tl.tuple,
    threshold: tl.tensor,
    row_count: tl.tensor,
    class_count: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(row_count, block)
    image = program // block_count
    index = (program % block_count * block + tl.arange(0, block))[:, None]
    source, flat_index = (
        scores[0] + image * scores[1] + index * scores[2],
        image * row_count + index,
    )
    maxima = tl.full((block, 16), -float("inf"), keys.dtype.element_ty)
    argmaxima = tl.zeros((block, 16), tl.int32)
    for first in range(0, class_count, 16):
        labels = first + tl.arange(0, 16)[None, :]
        mask = (index < row_count) & (labels < class_count)
        tile = tl.load(source + labels * scores[3], mask, -float("inf"))
        if best_labels is None:
            tile = _compute_key(
                tile, image, index, labels, mask, rows, weights, thresholds, threshold, width
            )
            tl.store(keys + flat_index * class_count + labels, tile, mask)
        else:
            tile = tl.where(tile == tile, tile, float("inf"))  # NaN is the maximum, and fails
            argmaxima = tl.where(tile > maxima, labels.to(tl.int32), argmaxima)
            maxima = tl.maximum(maxima, tile)
    if best_labels is not None:
        score, present = tl.max(maxima, 1, keep_dims=True), index < row_count
        label = tl.min(tl.where(maxima == score, argmaxima, class_count), 1, keep_dims=True)
        key = _compute_key(
            score, image, index, label, present, rows, weights, thresholds, threshold, width
        )
        tl.store(keys + flat_index, key, present)
        tl.store(best_labels + flat_index, label, present)


@jit_helper
def _compute_key(
    score: tl.tensor,
    image: tl.tensor,
    index: tl.tensor,
    label: tl.tensor,
    mask: tl.tensor,
    rows: tl.tuple,
    weights: tl.tuple,
    thresholds: tl.tuple,
    threshold: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    index, label = tl.broadcast(index, label)
    if thresholds is None:
        bound = tl.full(score.shape, threshold, score.dtype)
    else:
        bound = tl.load(thresholds[0] + label * thresholds[1], mask, 0)
    if weights is not None:
        weight = tl.load(weights[0] + image * weights[1] + index * weights[2], mask, 0)
        score, mask = score * weight, mask & (weight > bound)
    passing = mask & (score > bound) & (score < float("inf"))
    source, finite = rows[0] + image * rows[1] + index * rows[2] + label * rows[3], passing
    for column in tl.static_range(width):
        finite &= tl.abs(tl.load(source + column * rows[4], passing, 0)) < float("inf")
    return tl.where(finite, score + 0.0, -float("inf"))  # a radix sort may order -0.0 below 0.0


@Kernel
def _compact_candidates(
    counts: tl.tensor,
    keys: tl.tensor,
    limit: tl.tensor,
    size: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    offset = image * size
    total = compact_largest(keys + offset, 1, size, limit, values + offset, index + offset, block)
    tl.store(counts + image, total)


@Kernel
def _gather_candidates(
    out_rows: tl.tensor,
    out_scores: tl.tensor,
    out_labels: tl.tensor,
    out_index: tl.tensor,
    rows: tl.tuple,
    keys: tl.tensor,
    best_labels: tl.tensor,
    order: tl.tuple,
    counts: tl.tensor,
    class_count: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write candidates by rank. With `counts`, `keys` and `order` are compacted, but not sorted."""
    program, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(length, block)
    image, first = program // block_count, program % block_count * block
    positions, keys = first + tl.arange(0, block), keys + image * capacity
    count = capacity if counts is None else tl.load(counts + image)
    selected = positions < count
    source = tl.load(order[0] + image * order[1] + positions * order[2], selected, 0)
    if counts is None:
        score, ranks = tl.load(keys + source, selected, -float("inf")), positions
        selected = score > -float("inf")
    else:
        score = tl.load(keys + positions, selected, 0)
        ranks = compute_ranks(keys, 1, tl.where(first < count, count, 0), positions, block)
        ranks = tl.where(selected, ranks, positions)
    if best_labels is None:
        index, label = source // class_count, source % class_count
    else:
        index, label = source, tl.load(best_labels + image * capacity + source, selected, 0)
    target, mask = image * length + ranks, positions < length
    tl.store(out_scores + target, tl.where(selected, score, 0), mask)
    tl.store(out_labels + target, tl.where(selected, label, -1), mask)
    tl.store(out_index + target, tl.where(selected, index, -1), mask)
    row = rows[0] + image * rows[1] + index * rows[2] + label * rows[3]
    for column in tl.static_range(width):
        value = tl.load(row + column * rows[4], selected, 0)
        tl.store(out_rows + target * width + column, value, mask)
