"""The compiled GPU engine, for CUDA tensors and CuPy arrays alike.

A traced formula is printed as Triton functions, which the kernels take as compile-time arguments.
Kernels read strided arrays in place. No result depends on the order in which programs run.
"""

from anchorcore_backends.engines.array import ArrayEngine
from anchorcore_backends.engines.triton import (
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


class TritonEngine(ArrayEngine):
    """Implements `protocol.Engine` with Triton kernels."""

    name = "triton"
    fuses_maps = True
    can_read = staticmethod(runtime.can_read)

    plan_function = staticmethod(runtime.plan_function)
    map_rows = staticmethod(map.map_rows)
    map_reduce = staticmethod(reduce.map_reduce)
    log_sum_exp = staticmethod(reduce.log_sum_exp)
    expand_tiling = staticmethod(tiling.expand_tiling)
    map_pairs = staticmethod(pairwise.map_pairs)
    find_best_pairs = staticmethod(search.find_best_pairs)
    find_top_k = staticmethod(search.find_top_k)
    find_best_columns = staticmethod(search.find_best_columns)
    resolve_conflicts = staticmethod(conflicts.resolve_conflicts)
    match_one_to_one = staticmethod(conflicts.match_one_to_one)
    select_candidates = staticmethod(select.select_candidates)
    mark_largest = staticmethod(select.mark_largest)
    mark_nth_true = staticmethod(select.mark_nth_true)
    suppress_candidates = staticmethod(suppress.suppress_candidates)
    suppress_rows = staticmethod(suppress.suppress_rows)
    solve_assignment = staticmethod(assignment.solve_assignment)
    gather_rows = staticmethod(index.gather_rows)
    scatter_reduce = staticmethod(index.scatter_reduce)
