"""The engine that defines every result: formulas called on tiles of any array API library.

It uses few large operations and, suppression and `find_pairs_above` aside, never reads a value, so
it serves every device, automatic differentiation and tracers.
"""

from anchorcore_backends.engines.array import (
    assignment,
    conflicts,
    index,
    map,
    pairwise,
    reduce,
    runtime,
    search,
    select,
    suppress,
    tiling,
)


class ArrayEngine:
    """Implements every primitive of `protocol.Engine`."""

    name = "array"
    fuses_maps = False

    plan_function = staticmethod(runtime.plan_function)
    map_rows = staticmethod(map.map_rows)
    map_reduce = staticmethod(reduce.map_reduce)
    log_sum_exp = staticmethod(reduce.log_sum_exp)
    expand_tiling = staticmethod(tiling.expand_tiling)
    map_pairs = staticmethod(pairwise.map_pairs)
    find_best_pairs = staticmethod(search.find_best_pairs)
    find_top_k = staticmethod(search.find_top_k)
    find_best_columns = search.find_best_columns
    resolve_conflicts = conflicts.resolve_conflicts
    match_one_to_one = staticmethod(conflicts.match_one_to_one)
    find_pairs_above = staticmethod(search.find_pairs_above)
    select_candidates = staticmethod(select.select_candidates)
    mark_largest = staticmethod(select.mark_largest)
    mark_nth_true = staticmethod(select.mark_nth_true)
    suppress_candidates = staticmethod(suppress.suppress_candidates)
    suppress_rows = staticmethod(suppress.suppress_rows)
    solve_assignment = staticmethod(assignment.solve_assignment)
    gather_rows = staticmethod(index.gather_rows)
    scatter_reduce = staticmethod(index.scatter_reduce)
