"""The CPU engine of the base install, in plain NumPy.

On the host, reading a value costs nothing, so these loops skip the pairs whose bounds do not
intersect. The engine is frozen: it inherits new primitives from the array engine.
"""

from anchorcore_backends.engines.array import ArrayEngine
from anchorcore_backends.engines.numpy import (
    cluster,
    conflicts,
    map,
    pairwise,
    rescore,
    search,
    segments,
    select,
    suppress,
    tiling,
)


class NumpyEngine(ArrayEngine):
    """Implements `protocol.HostEngine` without a compiler."""

    name = "numpy"

    map_rows = staticmethod(map.map_rows)
    expand_tiling = staticmethod(tiling.expand_tiling)
    map_pairs = staticmethod(pairwise.map_pairs)
    find_best_pairs = staticmethod(search.find_best_pairs)
    find_top_k = staticmethod(search.find_top_k)
    match_one_to_one = staticmethod(conflicts.match_one_to_one)
    find_pairs_above = staticmethod(search.find_pairs_above)
    select_candidates = staticmethod(select.select_candidates)
    mark_largest = staticmethod(select.mark_largest)
    mark_nth_true = staticmethod(select.mark_nth_true)
    suppress_candidates = staticmethod(suppress.suppress_candidates)
    suppress_rows = staticmethod(suppress.suppress_rows)
    rescore_rows = staticmethod(rescore.rescore_rows)
    cluster_rows = staticmethod(cluster.cluster_rows)
    sort_segments = staticmethod(segments.sort_segments)
    rank_duplicates = staticmethod(segments.rank_duplicates)
    find_segment_pairs = staticmethod(segments.find_segment_pairs)
    match_greedy = staticmethod(segments.match_greedy)
    scan_hit_rates = staticmethod(segments.scan_hit_rates)
