"""Conflicts between the columns' candidate lists, resolved on the lists and then scattered.

An image's lists are flattened to ``M * k`` entries, which are usually far fewer than its rows.
"""

import math
from collections.abc import Sequence

from anchorcore_backends.arrays import Array, arange, full, get_namespace, repeat_step, take_along
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.index import gather_rows, gather_values, scatter_reduce
from anchorcore_backends.engines.array.runtime import call_formula, get_batch_size, split_columns
from anchorcore_backends.engines.array.search import find_finite_rows
from anchorcore_backends.engines.protocol import Engine
from anchorcore_backends.results import Assignment, Resolution


def resolve_conflicts(
    engine: Engine,
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    candidates: Array,
    priority: Formula,
    score: Formula,
    params: Sequence[float],
    listed_only: bool,
    limit: int | None,
) -> Resolution:
    """See `primitives.resolve_conflicts`. The `engine` searches the columns for contested rows."""
    xp, image_count = get_namespace(a), get_batch_size(a, b, table, keys, candidates)
    row_count, (_, column_count, k) = a.shape[1], candidates.shape
    entry_count = column_count * k
    if 0 in (image_count, row_count, entry_count):
        return Resolution(
            full((image_count, row_count), -1, candidates),
            full((image_count, row_count), 0, a),
            full((image_count, column_count, 2), 0, a),
        )
    index = xp.reshape(candidates, (candidates.shape[0], entry_count))
    index = xp.broadcast_to(xp.where(index < row_count, index, -1), (image_count, entry_count))
    position, rows = arange(entry_count, index)[None, :], gather_rows(a, index, math.nan)
    if table is not None:
        table = take_along(table, xp.where(index >= 0, index, 0)[..., None], 1)
        table = xp.astype(table, a.dtype, copy=False)

    def evaluate_pairs(formula: Formula, column: Array) -> Array:
        columns, values = gather_rows(b, column, math.nan), list(params)
        usable = find_finite_rows(rows) & find_finite_rows(columns)
        if table is not None:
            key = gather_values(keys, column, -1)
            usable = usable & (key >= 0) & (key < table.shape[2])
            values.insert(0, take_along(table, xp.where(usable, key, 0)[..., None], 2)[..., 0])
        result = call_formula(formula, [split_columns(rows), split_columns(columns)], values)
        outside = get_support(formula).outside
        return xp.where(usable & (result > outside), result, outside)

    lister = xp.where(index >= 0, position // k, -1)
    first = gather_values(scatter_reduce(position, index, row_count, "min", entry_count), index, -1)
    is_first = first == position  # such an entry represents its row from here on
    if listed_only:
        values = evaluate_pairs(priority, lister)
        peak = gather_values(scatter_reduce(values, first, entry_count, "max", -math.inf), first, 0)
        attains = (values == peak) & (values > get_support(priority).outside)
        winner = scatter_reduce(
            lister, xp.where(attains, first, -1), entry_count, "min", column_count
        )
        winner = xp.where(winner < column_count, winner, -1)
    else:
        is_repeat = xp.astype(~is_first, index.dtype)
        is_contested = scatter_reduce(is_repeat, first, entry_count, "max", 0) > 0
        contested = xp.where(is_contested[..., None], rows, math.nan)
        winner = engine.find_best_columns(contested, b, table, keys, priority, params).index
        winner = xp.where(is_contested, winner, lister)
    owner = xp.where(is_first, winner, -1)

    priorities, scores = (evaluate_pairs(formula, owner) for formula in (priority, score))
    scores = xp.where(scores > 0, scores, 0.0)
    if limit is not None:
        owner = xp.where(_rank_within_owner(owner, scores, index, column_count) < limit, owner, -1)
    index = xp.where(owner >= 0, index, -1)
    maxima = [scatter_reduce(x, owner, column_count, "max", 0) for x in (priorities, scores)]
    return Resolution(
        scatter_reduce(owner, index, row_count, "max", -1),
        scatter_reduce(scores, index, row_count, "max", 0),
        xp.stack(maxima, axis=-1),
    )


def _rank_within_owner(owner: Array, scores: Array, index: Array, column_count: int) -> Array:
    """Return each entry's rank among those of its owner, by descending score, then by index."""
    rank = _invert_permutation(_sort_by_keys(owner, -scores, index))
    first_rank = scatter_reduce(rank, owner, column_count, "min", rank.shape[1])
    return rank - gather_values(first_rank, owner, 0)


def _sort_by_keys(*keys: Array) -> Array:
    """Return the stable lexicographic order of ``(B, L)`` keys, the most significant first."""
    xp = get_namespace(keys[0])
    order = xp.argsort(keys[-1], axis=1, stable=True)
    for key in keys[-2::-1]:
        order = take_along(order, xp.argsort(take_along(key, order, 1), axis=1, stable=True), 1)
    return order


def _invert_permutation(order: Array) -> Array:
    length = order.shape[1]
    return scatter_reduce(arange(length, order)[None, :], order, length, "max", 0)


def match_one_to_one(values: Array, index: Array, row_count: int) -> Assignment:
    """See `primitives.match_one_to_one`.

    In each round, every column selects its best row that no better pair has selected. A round
    fixes at least the best remaining pair, so M rounds are enough.
    """
    xp, (image_count, column_count, k) = get_namespace(index), index.shape
    entry_count = column_count * k  # also the rank that stands for no pair
    if 0 in (image_count, entry_count):
        sizes = row_count, column_count
        return Assignment(*(full((image_count, size), -1, index) for size in sizes))
    row, values = (xp.reshape(x, (image_count, entry_count)) for x in (index, values))
    order = _sort_by_keys(-values, row)
    rank = xp.where(row >= 0, _invert_permutation(order), entry_count)
    # The rank of its best pair identifies a row, so that the arrays of a round are short.
    row_id = gather_values(scatter_reduce(rank, row, row_count, "min", entry_count), row, -1)
    row_id_by_rank = take_along(row_id, order, 1)

    def find_best_ranks(ranks: Array) -> Array:
        return xp.min(xp.reshape(ranks, index.shape), axis=2)

    def run_round(selected: Array) -> tuple[Array]:
        selected_rows = gather_values(row_id_by_rank, selected, -1)
        leading = scatter_reduce(selected, selected_rows, entry_count, "min", entry_count)
        is_available = rank <= gather_values(leading, row_id, entry_count)
        return (find_best_ranks(xp.where(is_available, rank, entry_count)),)

    (selected,) = repeat_step(min(column_count, row_count), run_round, find_best_ranks(rank))
    row_of_column = gather_values(take_along(row, order, 1), selected, -1)
    columns = arange(column_count, index)[None, :]
    return Assignment(scatter_reduce(columns, row_of_column, row_count, "max", -1), row_of_column)
