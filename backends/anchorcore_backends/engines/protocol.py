"""What an engine provides: one method for each primitive.

The function of the same name in `primitives` states the contract. Arrays arrive with exactly one
batch axis, of size 1 or B, except in the methods for maps. The other arguments are numbers,
strings, formulas, None and tuples.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from anchorcore_backends.arrays import Array, Reduction
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.results import (
    Assignment,
    BestColumns,
    BestPairs,
    Candidates,
    GreedyMatches,
    Marking,
    Pairs,
    Resolution,
    SegmentPairs,
    Segments,
    Tiling,
    TopK,
)


class Engine(Protocol):
    """Runs formulas. `array.ArrayEngine` defines every result, and the others inherit from it."""

    name: str
    #: Whether searches take `MappedRows`. Their other arrays may then lack the batch axis.
    fuses_maps: bool

    def plan_function[F: Callable[..., Any]](self, function: F) -> F:
        """Return the fastest way to run a function that only calls primitives and takes views."""

    def map_rows(self, formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
        """Evaluate a formula element by element."""

    def map_reduce(
        self, formula: Formula, rows: Sequence[Array], values: Sequence[Any], axis_count: int | None
    ) -> Any:
        """Sum a formula over the last loop axes."""

    def log_sum_exp(self, x: Array) -> Array:
        """Reduce the last axis of ``(B, N, C)``."""

    def expand_tiling(self, tiling: Tiling, like: Array) -> list[Array]:
        """Repeat patterns of points on the device of `like`."""

    def map_pairs(self, formula: Formula, a: Array, b: Array, params: Sequence[float]) -> Array:
        """Evaluate a formula for every pair of rows."""

    def find_best_columns(
        self,
        a: Array,
        b: Array,
        table: Array | None,
        keys: Array | None,
        formula: Formula,
        params: Sequence[float],
    ) -> BestColumns:
        """Find the largest value of each row."""

    def find_best_pairs(
        self,
        a: Array,
        b: Array,
        table: Array | None,
        keys: Array | None,
        formula: Formula,
        params: Sequence[float],
        mark: Marking,
        min_marked: float,
    ) -> BestPairs:
        """Find the largest value of each row and each column."""

    def find_top_k(
        self,
        a: Array,
        b: Array,
        table: Array | None,
        keys: Array | None,
        formula: Formula,
        params: Sequence[float],
        k: int,
        dynamic_k: bool,
    ) -> TopK:
        """Find the `k` largest values of each column."""

    def resolve_conflicts(
        self,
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
        """Give each listed row one column."""

    def match_one_to_one(self, values: Array, index: Array, row_count: int) -> Assignment:
        """Pair rows and columns one to one by descending value."""

    def find_pairs_above(
        self, formula: Formula, a: Array, b: Array, params: Sequence[float], threshold: float
    ) -> Pairs:
        """List the pairs whose value is above `threshold`."""

    def select_candidates(
        self,
        rows: Array,
        scores: Array,
        weights: Array | None,
        thresholds: Array | None,
        threshold: float,
        every_label: bool,
        limit: int | None,
        padded: bool,
    ) -> Candidates:
        """Select the ``(B, N, 1 or C, K)`` rows whose scores are above a threshold."""

    def mark_largest(self, values: Array, counts: Array | None, count: int) -> Array:
        """Mark the largest values of each row: ``(B, 1)`` `counts` of them, or else `count`."""

    def mark_nth_true(self, mask: Array, ranks: Array) -> Array:
        """Mark the true entries of each row that have these ranks."""

    def suppress_candidates(
        self,
        rows: Array,
        scores: Array,
        labels: Array,
        index: Array,
        formula: Formula,
        threshold: float,
        by_label: bool,
        limit: int,
    ) -> Candidates:
        """Run greedy suppression on sorted candidates, and gather those that are kept."""

    def suppress_rows(
        self,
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
        """Run greedy suppression."""

    def solve_assignment(self, cost: Array, valid: Array | None) -> Assignment:
        """Pair rows and columns at the minimum total cost."""

    def gather_rows(self, table: Array, index: Array, fill: float) -> Array:
        """Read rows by index."""

    def scatter_reduce(
        self, values: Array, index: Array, size: int, reduction: Reduction, start: float
    ) -> Array:
        """Reduce values by index."""


class HostEngine(Engine, Protocol):
    """An engine for NumPy arrays. It also runs the primitives that are inherently sequential."""

    def rescore_rows(
        self,
        rows: Array,
        scores: Array,
        labels: Array | None,
        formula: Formula,
        params: Sequence[float],
        min_score: float,
        limit: int,
    ) -> tuple[Array, Array]:
        """Run greedy rescoring on one image."""

    def cluster_rows(
        self,
        rows: Array,
        weights: Array,
        labels: Array | None,
        formula: Formula,
        params: Sequence[float],
        threshold: float,
    ) -> tuple[Array, Array]:
        """Run greedy clustering on one image."""

    def sort_segments(self, keys: Array, segment_count: int, scores: Array | None) -> Segments:
        """Group items by key, in the order of descending scores."""

    def rank_duplicates(self, keys: Array, key_count: int, segments: Segments) -> Array:
        """Number the occurrences of each key within each segment."""

    def find_segment_pairs(
        self,
        formula: Formula,
        queries: Array,
        query_offsets: Array,
        targets: Array,
        target_offsets: Array,
        threshold: float,
        labels: tuple[Array, Array] | None,
    ) -> SegmentPairs:
        """List the pairs within each segment whose value is above `threshold`."""

    def match_greedy(
        self, pairs: SegmentPairs, order: Array, allowed: Array, preferred: Array, reusable: Array
    ) -> GreedyMatches:
        """Run one greedy matching for each bit."""

    def scan_hit_rates(
        self,
        hits: Array,
        counted: Array,
        selected: Array,
        offsets: Array,
        totals: Array,
        levels: Array,
    ) -> tuple[Array, Array]:
        """Find the highest running hit rate at or after each level."""
