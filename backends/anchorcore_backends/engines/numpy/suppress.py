"""Greedy suppression that compares kept rows with their neighbors only."""

from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_batch_size, get_image
from anchorcore_backends.engines.array.suppress import stack_ragged, suppress_block
from anchorcore_backends.engines.numpy.pairwise import map_pairs
from anchorcore_backends.engines.numpy.select import stack_candidates
from anchorcore_backends.engines.numpy.tree import Tree
from anchorcore_backends.results import Candidates

_BLOCK_SIZE = 160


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
    kept = []
    for image in range(get_batch_size(rows, scores, labels)):
        columns, score = get_image(rows, image).T.copy(), get_image(scores, image)
        usable = np.isfinite(columns).all(axis=0) & (score > min_score) & (score < np.inf)
        order = np.flatnonzero(usable)[np.argsort(-score[usable], kind="stable")]
        groups = None if labels is None else get_image(labels, image)
        kept.append(_suppress_in_order(columns, groups, order, formula, params, threshold, limit))
    return stack_ragged(kept, limit if padded else None)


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
    images = []
    for image in range(len(rows)):
        columns, groups = rows[image].T.copy(), labels[image] if by_label else None
        order = np.flatnonzero(np.isfinite(columns).all(axis=0) & (index[image] >= 0))
        kept = _suppress_in_order(columns, groups, order, formula, (), threshold, limit)
        images.append([field[image, kept] for field in (rows, scores, labels, index)])
    return stack_candidates(images, rows, limit)


def _suppress_in_order(
    columns: Array,
    groups: Array | None,
    order: Array,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
    limit: int,
) -> Array:
    """Resolve a block of the best pending rows, suppress their neighbors, and repeat."""
    columns, groups = columns.take(order, axis=1), None if groups is None else groups[order]
    pending, kept = np.ones(len(order), bool), np.zeros(len(order), bool)
    tree, start, kept_count = None, 0, 0
    while kept_count < limit and len(
        block := start + np.flatnonzero(pending[start:])[:_BLOCK_SIZE]
    ):
        block_rows, start = columns.take(block, axis=1).T[None], block[-1] + 1
        conflicts = threshold < map_pairs(formula, block_rows, block_rows, params)[0].T
        if groups is not None:
            conflicts &= groups[block] == groups[block, None]
        survivors = block[suppress_block(conflicts, pending[block])]
        kept[survivors], pending[block] = True, False
        kept_count += len(survivors)
        if kept_count >= limit or start == len(pending):
            break
        tree = tree or Tree(formula, params, columns, groups)
        query_groups = None if groups is None else groups[survivors]
        for row, query, _ in tree.find_pairs(
            columns[:, survivors], threshold, query_groups, pending
        ):
            same_group = ... if groups is None else groups[row] == groups[survivors[query]]
            pending[row[same_group]] = False
    return order[kept][:limit]
