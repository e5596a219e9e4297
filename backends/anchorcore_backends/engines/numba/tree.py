"""Nested hulls over a staged table find the leaves that a query's bounds intersect.

A leaf is `LANES` consecutive rows, and a node has `LANES` children, so one vector comparison tests
them all. Hulls are tight when neighbors in space are neighbors in order.
"""

from typing import NamedTuple

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    blend_lanes,
    call_kernel,
    compare_greater,
    compare_greater_equal,
    find_first_lane,
    get_address,
    load_vector,
    reduce_max,
    reduce_min,
)
from anchorcore_backends.engines.numba.runtime import jit_helper, jit_inline
from anchorcore_backends.engines.numba.sorting import compute_curve_order
from anchorcore_backends.engines.numba.staging import FIRST, PAIR, allocate_table, stage_rows


class Tree(NamedTuple):
    """The first side's rows, and buffers for one query's results."""

    table: Array
    live: Array  # per leaf, the lanes that may be selected; a loop may clear more
    hulls: Array  # (4, nodes): the leaves, then their parents, and so on; NaN where empty
    levels: Array  # where each level starts in `hulls`
    leaves: Array  # those that the query intersects, ascending
    values: Array  # the formula on each lane of those leaves
    entries: Array  # what a lookup gave for each lane of those leaves


@jit_helper
def build_tree(table: Array, count: int) -> Tree:
    """Index the first `count` rows of a staged table."""
    leaf_count = -(-count // LANES)
    levels, depth, size, total = np.empty(16, np.int64), 0, leaf_count, 0
    while depth == 0 or size > 1:
        size = -(-size // LANES)
        levels[depth], depth, total = total, depth + 1, total + size * LANES
    hulls, live = np.empty((4, total), table.dtype), np.empty(leaf_count, np.int64)
    for node in range(total):
        hulls[0, node] = np.nan
    for row in range(count, leaf_count * LANES):
        table[0, row] = np.nan
    for leaf in range(leaf_count):
        live[leaf] = _store_hull(table, leaf * LANES, hulls, leaf)
    for level in range(1, depth):
        for node in range((levels[level] - levels[level - 1]) // LANES):
            _store_hull(hulls, levels[level - 1] + node * LANES, hulls, levels[level] + node)
    buffers = np.empty((2, leaf_count * LANES), table.dtype)
    return Tree(
        table, live, hulls, levels[:depth], np.empty(total + 1, np.int64), buffers[0], buffers[1]
    )


@jit_helper
def build_sorted_tree(code: Array, rows: Array, params: Array) -> tuple[Tree, Array]:
    """Index rows that come in no spatial order. Also return the row at each tree position."""
    table = stage_rows(code, FIRST, rows, params)
    order, sorted_table = (
        compute_curve_order(table, len(rows)),
        allocate_table(code, FIRST, len(rows), rows),
    )
    for line in range(len(table)):
        for position in range(len(rows)):
            sorted_table[line, position] = table[line, np.uint64(order[position])]
    return build_tree(sorted_table, len(rows)), order


@jit_inline
def _store_hull(bounds: Array, start: int, hulls: Array, node: int) -> int:
    present = compare_greater_equal(
        load_vector(bounds, (0, start)), load_vector(bounds, (0, start))
    )
    if present:
        for axis in range(2):
            low, high = load_vector(bounds, (axis, start)), load_vector(bounds, (axis + 2, start))
            hulls[axis, node] = reduce_min(
                blend_lanes(compare_greater_equal(low, low) & present, low, np.inf)
            )
            hulls[axis + 2, node] = reduce_max(
                blend_lanes(compare_greater_equal(high, high) & present, high, -np.inf)
            )
    return int(present)


@jit_inline
def find_intersecting_lanes(bounds: Array, start: int, queries: Array, j: int) -> int:
    """Return the lanes, from `start` on, whose bounds intersect those of query `j`."""
    return int(
        compare_greater_equal(queries[2, j], load_vector(bounds, (0, start)))
        & compare_greater_equal(queries[3, j], load_vector(bounds, (1, start)))
        & compare_greater_equal(load_vector(bounds, (2, start)), queries[0, j])
        & compare_greater_equal(load_vector(bounds, (3, start)), queries[1, j])
    )


@jit_inline
def search_leaves(tree: Tree, queries: Array, j: int) -> int:
    """List in `tree.leaves` the live leaves that query `j` intersects, and return how many."""
    if len(tree.live) == 0:
        return 0
    queue, head, tail = tree.leaves, 0, 1
    queue[0] = 0
    for level in range(len(tree.levels) - 1, -1, -1):
        end, start = tail, tree.levels[level]
        for queued in range(head, end):
            first = queue[np.uint64(queued)] * LANES
            lanes = find_intersecting_lanes(tree.hulls, start + first, queries, j)
            while lanes:
                queue[np.uint64(tail)] = first + find_first_lane(lanes)
                tail, lanes = tail + 1, lanes & (lanes - 1)
        head = end
    count = 0
    for queued in range(head, tail):
        queue[np.uint64(count)] = leaf = queue[np.uint64(queued)]
        count += tree.live[np.uint64(leaf)] != 0
    return count


@jit_inline
def evaluate_leaves(
    code: Array, tree: Tree, count: int, queries: Array, j: int, params: Array
) -> None:
    """Fill `tree.values` for the `count` listed leaves against query `j`."""
    rows = get_address(tree.leaves, 0), get_address(tree.table, (0, 0)), tree.table.shape[1]
    query = get_address(queries, (0, j)), queries.shape[1]
    rest = get_address(tree.entries, 0), get_address(params, 0), get_address(tree.values, 0)
    call_kernel(code[PAIR], (count * LANES,) + rows + query + rest)  # noqa: RUF005


@jit_inline
def query_tree(code: Array, tree: Tree, queries: Array, j: int, params: Array) -> int:
    """Search, then evaluate, a formula that has no lookup. Return the number of leaves."""
    count = search_leaves(tree, queries, j)
    evaluate_leaves(code, tree, count, queries, j, params)
    return count


@jit_inline
def find_lanes_above(tree: Tree, n: int, threshold: float) -> int:
    """Return the live lanes of the n-th listed leaf whose values are above `threshold`."""
    live = tree.live[np.uint64(tree.leaves[np.uint64(n)])]
    return int(compare_greater(load_vector(tree.values, n * LANES), threshold) & live)
