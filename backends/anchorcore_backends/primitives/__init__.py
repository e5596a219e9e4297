"""The primitives: loops that run any formula, on the engine that suits the arrays.

Each module holds one family's contracts and entry points. Callers have promoted dtypes (see
`arrays`) and validated shapes. Leading axes broadcast as batches; engines see exactly one batch
axis, of size 1 or B.

The primitives of `search`, `select`, `suppress` and `sequential` share four rules. A row with an
entry that is not finite is never selected and affects no other, so NaN serves as padding. Only
values above the formula's outside value are selected. Ties go to the lower index. Results carry no
gradients.
"""

from anchorcore_backends.compiler.formula import Range, Table
from anchorcore_backends.engines.array.map import get_loop_shape
from anchorcore_backends.primitives.assignment import solve_assignment
from anchorcore_backends.primitives.conflicts import match_one_to_one, resolve_conflicts
from anchorcore_backends.primitives.index import (
    gather_rows,
    gather_values,
    scatter_reduce,
)
from anchorcore_backends.primitives.map import join_rows, map_rows
from anchorcore_backends.primitives.pairwise import map_pairs
from anchorcore_backends.primitives.reduce import log_sum_exp, map_reduce
from anchorcore_backends.primitives.search import (
    count_rows,
    defer_map,
    find_best_columns,
    find_best_pairs,
    find_pairs_above,
    find_top_k,
)
from anchorcore_backends.primitives.segments import (
    find_segment_pairs,
    match_greedy,
    rank_duplicates,
    scan_hit_rates,
    sort_segments,
)
from anchorcore_backends.primitives.select import mark_largest, mark_nth_true, select_candidates
from anchorcore_backends.primitives.sequential import cluster_rows, rescore_rows
from anchorcore_backends.primitives.sorting import sort_spatially
from anchorcore_backends.primitives.suppress import suppress_candidates, suppress_rows
from anchorcore_backends.primitives.tiling import expand_tiling

__all__ = [
    "Range",
    "Table",
    "cluster_rows",
    "count_rows",
    "defer_map",
    "expand_tiling",
    "find_best_columns",
    "find_best_pairs",
    "find_pairs_above",
    "find_segment_pairs",
    "find_top_k",
    "gather_rows",
    "gather_values",
    "get_loop_shape",
    "join_rows",
    "log_sum_exp",
    "map_pairs",
    "map_reduce",
    "map_rows",
    "mark_largest",
    "mark_nth_true",
    "match_greedy",
    "match_one_to_one",
    "rank_duplicates",
    "rescore_rows",
    "resolve_conflicts",
    "scan_hit_rates",
    "scatter_reduce",
    "select_candidates",
    "solve_assignment",
    "sort_segments",
    "sort_spatially",
    "suppress_candidates",
    "suppress_rows",
]
