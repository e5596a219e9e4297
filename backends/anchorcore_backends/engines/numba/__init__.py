"""The compiled CPU engine, for NumPy arrays and views of CPU tensors.

A traced formula becomes a *kernel*: straight-line vector code, which Numba's code generator
compiles in some tens of milliseconds. The *loops* are ordinary Numba functions that call a kernel
through its address. So a loop is compiled once, and cached on disk, whatever formulas it runs.
"""

from anchorcore_backends.engines.numba import (
    assignment,
    cluster,
    conflicts,
    index,
    map,
    pairwise,
    reduce,
    rescore,
    search,
    segments,
    select,
    suppress,
)
from anchorcore_backends.engines.numpy import NumpyEngine


class NumbaEngine(NumpyEngine):
    """Implements `protocol.HostEngine` with compiled vector loops."""

    name = "numba"

    map_rows = staticmethod(map.map_rows)
    map_reduce = staticmethod(map.map_reduce)
    log_sum_exp = staticmethod(reduce.log_sum_exp)
    map_pairs = staticmethod(pairwise.map_pairs)
    find_best_pairs = staticmethod(search.find_best_pairs)
    find_top_k = staticmethod(search.find_top_k)
    resolve_conflicts = staticmethod(conflicts.resolve_conflicts)
    match_one_to_one = staticmethod(conflicts.match_one_to_one)
    find_pairs_above = staticmethod(search.find_pairs_above)
    select_candidates = staticmethod(select.select_candidates)
    mark_largest = staticmethod(select.mark_largest)
    suppress_candidates = staticmethod(suppress.suppress_candidates)
    suppress_rows = staticmethod(suppress.suppress_rows)
    solve_assignment = staticmethod(assignment.solve_assignment)
    gather_rows = staticmethod(index.gather_rows)
    rescore_rows = staticmethod(rescore.rescore_rows)
    cluster_rows = staticmethod(cluster.cluster_rows)
    sort_segments = staticmethod(segments.sort_segments)
    rank_duplicates = staticmethod(segments.rank_duplicates)
    find_segment_pairs = staticmethod(segments.find_segment_pairs)
    match_greedy = staticmethod(segments.match_greedy)
    scan_hit_rates = staticmethod(segments.scan_hit_rates)
