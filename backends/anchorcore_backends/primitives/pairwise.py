"""Evaluation of a formula on every pair of rows."""

from anchorcore_backends.arrays import Array, is_compiling, needs_gradient
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.compiler.graphs import unbind_formula
from anchorcore_backends.dispatch import ARRAY_ENGINE, select_engine
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.primitives.map import evaluate_map


def map_pairs(formula: Formula, a: Array, b: Array, *params: float) -> Array:
    """Evaluate ``formula(xp, a[i], b[j], *params)`` as ``(..., N, M)``, with gradients."""
    formula, numbers = unbind_formula(formula, params)
    engine, (first, second), restore = select_engine((a, b), differentiable=True)
    if engine is ARRAY_ENGINE and (needs_gradient(a) or needs_gradient(b)) and not is_compiling(a):
        from anchorcore_backends import autograd

        result = autograd.apply_pairs(evaluate_map, map_pairs, formula, a, b, numbers)
        if result is not None:
            return result
    if a.ndim == 2 == b.ndim:  # small calls have no time for general batches
        result = engine.map_pairs(formula, first[None, ...], second[None, ...], numbers)[0, ...]
        return result if restore is None else restore(result)
    engine, (a, b), batch = prepare_batch((a, b), (2, 2), differentiable=True)
    return batch.restore(engine.map_pairs(formula, a, b, numbers))
