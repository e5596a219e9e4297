"""Greedy suppression that never leaves the device.

`suppress_rows` takes a segment of the sorted rows at a time. The whole device writes a bit matrix
of which rows would suppress which, and one program per image resolves it by fixed-point iteration.
`suppress_candidates` keeps few rows, so one program per image also does the comparisons.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from anchorcore_backends.arrays import Array, full, get_namespace
from anchorcore_backends.compiler.formula import Column, Formula, Namespace
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.array.suppress import gather_candidates
from anchorcore_backends.engines.triton.codegen import get_pair_functions
from anchorcore_backends.engines.triton.index import gather_rows
from anchorcore_backends.engines.triton.map import map_rows
from anchorcore_backends.engines.triton.ranking import RANK_BLOCK, compute_ranks
from anchorcore_backends.engines.triton.runtime import (
    INTERPRETED,
    Kernel,
    Variable,
    allocate_array,
    count_blocks,
    create_view,
    get_dtype_name,
    get_strides,
    jit_helper,
    planned,
)
from anchorcore_backends.engines.triton.select import allocate_candidates
from anchorcore_backends.results import Candidates

#: The rows of one bit matrix, which takes about 2 MB per image.
SEGMENT_SIZE = 4096
#: The 32-bit words of the matrix that are resolved together. As many programs divide among them
#: the rows kept in earlier segments, and each adds one word to every row of the matrix.
CHUNK_WORDS = 16
#: Up to this many kept rows, one program is fast enough to compare them with every candidate.
MAX_SERIAL_LIMIT = 1024
#: From this many rows, the array library's sort is faster than counting ranks.
MIN_SORTED = 16_384
_CAPACITY_STEP = 512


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
    """See `primitives.suppress_rows`. Only a result that is not padded synchronizes, once."""
    xp, row_count, order = get_namespace(rows), rows.shape[1], None
    shape = get_batch_size(rows, scores, labels), limit if padded else min(limit, row_count)
    if 0 in shape or row_count == 0:
        return full(shape, -1, rows, xp.int64)
    if row_count >= MIN_SORTED:
        order = xp.argsort(map_rows(_compute_sort_key, [], [scores]), axis=1, stable=True)
    # The row count differs in nearly every call, so one plan serves a range of them.
    capacity = _CAPACITY_STEP * count_blocks(row_count, _CAPACITY_STEP)
    length = limit if padded or limit < row_count else capacity
    views = [None if x is None else _create_unsized_view(x) for x in (rows, scores, labels, order)]
    sizes = shape[0], capacity, length
    bounds = float(threshold), float(min_score)
    kept, counts = _suppress_segments(views, Variable(row_count), sizes, formula, params, bounds)
    return kept if padded else kept[:, : max(counts.tolist())]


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
    candidates = Candidates(rows, scores, labels, index)
    if min(limit, rows.shape[1]) <= MAX_SERIAL_LIMIT:
        return Candidates(*_suppress_serially(*candidates, formula, threshold, by_label, limit))
    keys, groups = map_rows(_mask_padding, [], [scores, index]), labels if by_label else None
    kept = suppress_rows(rows, keys, groups, formula, (), threshold, -math.inf, limit, True)
    return gather_candidates(candidates, kept, gather_rows)


def _compute_sort_key(xp: Namespace, score: Column) -> Column:
    return xp.where(xp.isfinite(score), 0.0 - score, math.inf)


def _mask_padding(xp: Namespace, score: Column, index: Column) -> Column:
    return xp.where(index >= 0, score, -math.inf)


def _create_unsized_view(x: Array) -> tuple[Array, tuple[int, ...]]:
    """Return the first row of ``(B, N, ...)``, which starts at its address, and its strides."""
    batch_stride, *strides = get_strides(x)
    return x[0, :1], (batch_stride if x.shape[0] > 1 else 0, *strides)


@planned
def _suppress_segments(
    views: Sequence[Any],
    row_count: Variable,
    sizes: tuple[int, int, int],
    formula: Formula,
    params: Sequence[float],
    bounds: tuple[float, float],
) -> tuple[Array, Array]:
    """Launch the kernels on results of `_create_unsized_view`."""
    rows, scores, labels, order = views
    (image_count, capacity, length), like = sizes, rows[0]
    pair, params = get_pair_functions(formula, like[None], like[None], params)
    inputs = [None if x is None else create_view(*x) for x in (rows, scores, labels)]
    if order is None:
        order = allocate_array((image_count, capacity), like, "int64"), (capacity, 1)
        program_count = image_count * count_blocks(capacity, RANK_BLOCK)
        _sort_scores(program_count, order[0], inputs[1], row_count, capacity, block=RANK_BLOCK)
    kept = allocate_array((image_count, length), like, "int64")
    counts = allocate_array((image_count,), like, "int64")
    # Line 0 holds the bits of the survivors. Each further line holds one word for every row.
    line_length = min(capacity, SEGMENT_SIZE)
    matrix_shape = image_count, 1 + CHUNK_WORDS + line_length // 32, line_length
    matrix = create_view(allocate_array(matrix_shape, like, "int32"))

    block = 1024 if INTERPRETED else 128 if pair.cheap else 16
    functions = {"first": pair.first, "second": pair.second, "value": pair.value}
    for start in range(0, capacity, SEGMENT_SIZE):
        size, shared_words = min(SEGMENT_SIZE, capacity - start), CHUNK_WORDS if start else 1
        state = kept, counts, matrix, create_view(*order), length, start, size, shared_words
        program_count = image_count * (shared_words + size // 32) * count_blocks(size, block)
        arguments = *state, row_count, *inputs, params, *bounds
        _compare_rows(program_count, *arguments, **functions, block=block)
        _resolve_matrix(image_count, *state, capacity, words=CHUNK_WORDS, warps=8)
    return kept, counts


@planned
def _suppress_serially(
    rows: Array,
    scores: Array,
    labels: Array,
    index: Array,
    formula: Formula,
    threshold: float,
    by_label: bool,
    limit: int,
) -> tuple[Array, ...]:
    outputs, (image_count, size, width) = allocate_candidates(rows, limit), rows.shape
    pair, params = get_pair_functions(formula, rows, rows, ())
    functions = {"first": pair.first, "second": pair.second, "value": pair.value}
    block = 64 if pair.cheap and get_dtype_name(rows.dtype) == "float32" else 32
    views = [create_view(x) for x in (outputs[0], rows, scores, labels, index)]
    arguments = *outputs[1:], *views, params, float(threshold), size, limit
    constants = {**functions, "by_label": by_label, "width": width, "block": block}
    _suppress_blocks(image_count if limit else 0, *arguments, **constants, warps=8)
    return outputs


@Kernel
def _sort_scores(
    order: tl.tensor, scores: tl.tuple, size: tl.tensor, capacity: tl.tensor, block: tl.constexpr
) -> None:
    program, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(capacity, block)
    image, positions = program // block_count, program % block_count * block + tl.arange(0, block)
    ranks = compute_ranks(scores[0] + image * scores[1], scores[2], size, positions, block)
    tl.store(order + image * capacity + ranks, positions, positions < size)


@Kernel
def _compare_rows(
    kept: tl.tensor,
    counts: tl.tensor,
    matrix: tl.tuple,
    order: tl.tuple,
    length: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    shared_words: tl.tensor,
    row_count: tl.tensor,
    rows: tl.tuple,
    scores: tl.tuple,
    labels: tl.tuple,
    params: tl.tuple,
    threshold: tl.tensor,
    min_score: tl.tensor,
    first: tl.constexpr,
    second: tl.constexpr,
    value: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write one word for each row of a block: which of 32 earlier rows would suppress it.

    The first `shared_words` are nonzero for a row that is unusable, or that a kept row suppresses.
    """
    program, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(size, block)
    word_count, block_start = shared_words + tl.cdiv(size, 32), program % block_count * block
    image, word = program // block_count // word_count, program // block_count % word_count
    count, is_shared = tl.load(counts + image, start > 0, 0), word < shared_words
    begin = 32 * tl.where(is_shared, word, word - shared_words)
    if (count < length) & (is_shared | (begin < block_start + block)):
        positions, bits = block_start + tl.arange(0, block), tl.arange(0, 32)[:, None]
        segment, stop = order[0] + image * order[1] + start * order[2], row_count - start
        present = positions < tl.minimum(size, stop)
        later = tl.load(segment + positions * order[2], present, 0)
        terms, bounds = first(rows, image, later[None, :], present[None, :], params)
        score = tl.load(scores[0] + image * scores[1] + later * scores[2], present, 0)
        passing = (score > tl.full((), min_score, score.dtype)) & (score < float("inf"))
        usable = passing[None, :] & (bounds[0] == bounds[0])
        conflicts = tl.broadcast_to((usable == 0) & (word == 0), (32, block))
        end = tl.where(is_shared, count, tl.minimum(begin + 32, stop))
        for offset in range(begin, end, 32 * shared_words):
            mask, in_kept = offset + bits < end, (word + bits * 0) < shared_words
            earlier = tl.load(kept + image * length + offset + bits, mask & in_kept, 0)
            earlier += tl.load(segment + (offset + bits) * order[2], mask & (in_kept == 0), 0)
            overlap = value(terms, second(rows, image, earlier, mask, params)[0], 0.0, params)
            found = (overlap > tl.full((), threshold, score.dtype)) & mask
            if labels is not None:
                source = labels[0] + image * labels[1]
                label = tl.load(source + later * labels[2], present, 0)
                found &= tl.load(source + earlier * labels[2], mask, 0) == label[None, :]
            conflicts |= found & (in_kept | (offset + bits < positions[None, :]))
        line = matrix[0] + image * matrix[1] + (1 + word) * matrix[2]
        tl.store(line + positions, tl.sum(conflicts.to(tl.int32) << bits, 0), positions < size)


@Kernel
def _resolve_matrix(
    kept: tl.tensor,
    counts: tl.tensor,
    matrix: tl.tuple,
    order: tl.tuple,
    length: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    shared_words: tl.tensor,
    capacity: tl.tensor,
    words: tl.constexpr,
) -> None:
    """Append the survivors of a segment to `kept`, and pad it after the last segment."""
    image, lanes, word = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, 32 * words),
        tl.arange(0, words),
    )
    kept, count = kept + image * length, tl.load(counts + image, start > 0, 0)
    survivor_bits, first = matrix[0] + image * matrix[1], tl.zeros((), tl.int64)
    while (first < size) & (count < length):
        positions = first + lanes
        present = positions < size
        shared = survivor_bits + (1 + word[:, None]) * matrix[2] + positions[None, :]
        tiles = shared + shared_words * matrix[2]
        written = present[None, :] & (32 * word[:, None] <= lanes[None, :])
        conflicts = tl.load(tiles + first // 32 * matrix[2], written, 0)
        suppressed = tl.load(shared, present[None, :] & (word[:, None] < shared_words), 0)
        for earlier in range(0, first // 32, words):
            tile = tl.load(tiles + earlier * matrix[2], present[None, :], 0)
            suppressed |= tile & tl.load(survivor_bits + earlier + word)[:, None]
        active = present & (_reduce_any(suppressed != 0) == 0)
        survives, changed = active, _reduce_any(active)
        while changed:  # each round makes at least one more row final; a few rounds are typical
            packed = _pack_bits(survives, words)[:, None]
            updated = active & (_reduce_any((conflicts & packed) != 0) == 0)
            survives, changed = updated, _reduce_any(updated != survives)
        tl.store(survivor_bits + first // 32 + word, _pack_bits(survives, words))
        targets = count + tl.cumsum(survives.to(tl.int32), 0) - 1
        index = tl.load(order[0] + image * order[1] + (start + positions) * order[2], survives, 0)
        tl.store(kept + targets, index, survives & (targets < length))
        count = tl.minimum(count + tl.sum(survives.to(tl.int32), 0), length)
        first += 32 * words
        tl.debug_barrier()
    tl.debug_barrier()
    tl.store(counts + image, count)
    for offset in range(tl.where(start + size == capacity, count, length), length, 32 * words):
        tl.store(kept + offset + lanes, -1, offset + lanes < length)


@Kernel
def _suppress_blocks(
    kept_scores: tl.tensor,
    kept_labels: tl.tensor,
    kept_index: tl.tensor,
    kept_rows: tl.tuple,
    rows: tl.tuple,
    scores: tl.tuple,
    labels: tl.tuple,
    index: tl.tuple,
    params: tl.tuple,
    threshold: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    first: tl.constexpr,
    second: tl.constexpr,
    value: tl.constexpr,
    by_label: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Compare each block of one image's candidates with the kept rows, then with itself."""
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    base, max_overlap = image * limit, tl.full((), threshold, kept_scores.dtype.element_ty)
    count, start = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while (start < size) & (count < limit):
        positions = start + lanes
        present = positions < size
        source = tl.load(index[0] + image * index[1] + positions * index[2], present, -1)
        label = tl.load(labels[0] + image * labels[1] + positions * labels[2], present, 0)
        score = tl.load(scores[0] + image * scores[1] + positions * scores[2], present, 0)
        terms, bounds = first(rows, image, positions[None, :], present[None, :], params)
        suppressed = tl.broadcast_to(bounds[0] != bounds[0], (block, block))
        for offset in range(0, count, block):
            earlier = offset + lanes[:, None]
            kept_terms = second(kept_rows, image, earlier, earlier < count, params)[0]
            found = (value(terms, kept_terms, 0.0, params) > max_overlap) & (earlier < count)
            if by_label:
                found &= tl.load(kept_labels + base + earlier, earlier < count, 0) == label[None, :]
            suppressed |= found
        block_terms = second(rows, image, positions[:, None], present[:, None], params)[0]
        conflicts = value(terms, block_terms, 0.0, params) > max_overlap
        conflicts &= lanes[:, None] < lanes[None, :]
        if by_label:
            conflicts &= label[:, None] == label[None, :]
        active = (source >= 0) & (_reduce_any(suppressed) == 0)
        survives, changed = active, _reduce_any(active)
        while changed:
            updated = active & (_reduce_any(conflicts & survives[:, None]) == 0)
            survives, changed = updated, _reduce_any(updated != survives)

        targets = count + tl.cumsum(survives.to(tl.int32), 0) - 1
        survives &= targets < limit
        tl.store(kept_scores + base + targets, score, survives)
        tl.store(kept_labels + base + targets, label, survives)
        tl.store(kept_index + base + targets, source, survives)
        for column in tl.static_range(width):
            entry = tl.load(
                rows[0] + image * rows[1] + positions * rows[2] + column * rows[3], present
            )
            tl.store(kept_rows[0] + (base + targets) * width + column, entry, survives)
        count += tl.sum(survives.to(tl.int32), 0)
        start = tl.where(tl.min(source, 0) < 0, size, start + block)  # padding comes last
        tl.debug_barrier()
    for offset in range(count, limit, block):
        padding, mask = base + offset + lanes, offset + lanes < limit
        tl.store(kept_scores + padding, 0, mask)
        tl.store(kept_labels + padding, -1, mask)
        tl.store(kept_index + padding, -1, mask)
        for column in tl.static_range(width):
            tl.store(kept_rows[0] + padding * width + column, 0, mask)


@jit_helper
def _reduce_any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), 0) > 0


@jit_helper
def _pack_bits(mask: tl.tensor, words: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(mask.to(tl.int32), (words, 32)) << tl.arange(0, 32)[None, :], 1)
