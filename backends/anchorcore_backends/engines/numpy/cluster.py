"""Greedy clustering, as many rows at a time as do not depend on each other."""

from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import call_formula
from anchorcore_backends.engines.numpy.tree import as_query_limits, compute_limits

_BLOCK_SIZE = 48


def cluster_rows(
    rows: Array,
    weights: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
) -> tuple[Array, Array]:
    """See `primitives.cluster_rows`."""
    usable = np.flatnonzero(np.isfinite(rows).all(axis=1) & (weights > 0) & (weights < np.inf))
    order = usable[np.argsort(-weights[usable], kind="stable")]
    groups = np.zeros(len(order), np.int64) if labels is None else labels[order]
    clusters = _Clusters(formula, params, threshold, rows[order].T.copy(), weights[order], groups)
    assigned_count = 0
    while assigned_count < len(order):
        assigned_count += clusters.assign_block(
            np.arange(assigned_count, min(assigned_count + _BLOCK_SIZE, len(order)))
        )
    seed_indices, means = np.full(len(rows), -1, np.int64), rows.copy()
    seed_indices[order], means[order] = order[clusters.seed_indices], clusters.means.T
    return seed_indices, means


class _Clusters:
    """Rows in visiting order. A cluster's mean, weight and bounds are stored at its seed row."""

    def __init__(
        self,
        formula: Formula,
        params: Sequence[float],
        threshold: float,
        columns: Array,
        weights: Array,
        groups: Array,
    ) -> None:
        self._formula, self._params = formula, params
        self._threshold = max(threshold, get_support(formula).outside)
        self._columns, self._groups = columns, groups
        self._query_limits = as_query_limits(compute_limits(formula, 1, columns))
        self._limits, self._total_weights = (
            np.empty_like(self._query_limits),
            weights.astype(np.float64),
        )
        self._existing = np.empty(0, np.int64)
        self.means, self.seed_indices = columns.astype(np.float64), np.arange(len(weights))

    @np.errstate(all="ignore")
    def assign_block(self, block: Array) -> int:
        """Assign the rows of `block` up to the first that depends on an earlier one of them.

        Return how many rows were assigned.
        """
        cluster_index, dtype = self._find_best_clusters(block), self._columns.dtype
        total_weights = self._total_weights[block] + np.where(
            cluster_index == block, 0, self._total_weights[cluster_index]
        )
        means = self.means[:, cluster_index]
        means += (self.means[:, block] - means) * (self._total_weights[block] / total_weights)
        pair = [tuple(means.astype(dtype)[:, None]), tuple(self._columns[:, block, None])]
        overlapping = call_formula(self._formula, pair, self._params) > self._threshold
        depends = (overlapping & (self._groups[block, None] == self._groups[block])) | (
            cluster_index[:, None] == cluster_index
        )
        count = int(np.tril(depends, -1).any(axis=1).argmax()) or len(block)
        block, cluster_index, means = block[:count], cluster_index[:count], means[:, :count]
        self.seed_indices[block], self._total_weights[cluster_index] = (
            cluster_index,
            total_weights[:count],
        )
        self.means[:, cluster_index] = means
        self._limits[:, cluster_index] = compute_limits(self._formula, 0, means.astype(dtype))
        self._existing = np.concatenate([self._existing, block[cluster_index == block]])
        return count

    def _find_best_clusters(self, block: Array) -> Array:
        """Return the seed row of each row's best existing cluster, or else the row itself."""
        existing, cluster_index = self._existing, block.copy()
        intersecting = (
            self._limits.take(existing, axis=1)[:, None] <= self._query_limits[:, block, None]
        ).all(0)
        intersecting &= self._groups[existing] == self._groups[block, None]
        row, position = np.divmod(np.flatnonzero(intersecting), len(existing))
        means = self.means[:, existing[position]].astype(self._columns.dtype)
        pair = [tuple(means), tuple(self._columns[:, block[row]])]
        values = call_formula(self._formula, pair, self._params)
        passing = np.flatnonzero(values > self._threshold)
        ranked = passing[np.argsort(-values[passing], kind="stable")]
        matched_rows, first = np.unique(row[ranked], return_index=True)
        cluster_index[matched_rows] = existing[position[ranked[first]]]
        return cluster_index
