"""The search and selection primitives as one ``torch.library`` operator.

``torch.compile`` fuses maps well. It would turn these primitives into dense matrices and sorts,
which are slower than the eager call. So it gets an opaque operator, which selects the usual engine
when the graph runs. A primitive without a method here is traced as the array engine runs it.
"""

from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from anchorcore_backends.dispatch import ARRAY_ENGINE, select_engine
from anchorcore_backends.engines.array import ArrayEngine
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.results import (
    Assignment,
    BestColumns,
    BestPairs,
    Candidates,
    Resolution,
    TopK,
)

_TENSOR, _INTEGER, _FLOAT = "<tensor>", "<integer>", "<float>"

# From a key to a method's name and its arguments, with placeholders for tensors and numbers.
_calls: dict[str, tuple[str, Any]] = {}

_library = torch.library.Library("anchorcore", "DEF")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "run_primitive(str key, Tensor[] tensors, SymInt[] integers, float[] floats, Tensor[] like)"
    " -> Tensor[]"
)


def _run_primitive(
    key: str, tensors: list[Tensor], integers: list[int], floats: list[float], like: list[Tensor]
) -> list[Tensor]:
    (name, template), (engine, arrays, restore) = _calls[key], select_engine(tensors)
    sources = {_TENSOR: iter(arrays), _INTEGER: iter(integers), _FLOAT: iter(floats)}
    result = getattr(engine, name)(*_fill_placeholders(template, sources))
    results = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
    return [(x if restore is None else restore(x)).contiguous() for x in results]


_library.impl("run_primitive", _run_primitive, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(
    "anchorcore::run_primitive", lambda *args: [torch.empty_like(x) for x in args[-1]]
)


def _fill_placeholders(template: Any, sources: dict[str, Iterator[Any]]) -> Any:
    if isinstance(template, tuple):
        return tuple(_fill_placeholders(x, sources) for x in template)
    return next(sources[template]) if template in sources else template


def _insert_placeholders(x: Any, targets: dict[str, list[Any]]) -> Any:
    if isinstance(x, (tuple, list)):
        return tuple([_insert_placeholders(item, targets) for item in x])
    if isinstance(x, bool) or not isinstance(x, (Tensor, int, float)):
        return x
    placeholder = _TENSOR if isinstance(x, Tensor) else _INTEGER if isinstance(x, int) else _FLOAT
    targets[placeholder].append(x)
    return placeholder


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register_call(name: str, template: Any) -> str:
    for key, call in _calls.items():
        if call == (name, template):
            return key
    _calls[key := f"{name}_{len(_calls)}"] = name, template
    return key


def _is_user_formula(x: Any) -> bool:
    """Tell whether `x` may read state that changes, which only tracing it would guard."""
    return callable(x) and not (
        isinstance(x, FunctionType) and x.__module__.startswith("anchorcore.")
    )


def _call_operator(name: str, args: Sequence[Any], *like: Tensor | None) -> list[Any]:
    """Run an engine's method, whose results have the shapes and dtypes of `like`."""
    if any(_is_user_formula(x) for x in args):
        result = getattr(ARRAY_ENGINE, name)(*args)
        return list(result) if isinstance(result, tuple) else [result]
    targets: dict[str, list[Any]] = {_TENSOR: [], _INTEGER: [], _FLOAT: []}
    key = _register_call(name, _insert_placeholders(args, targets))
    expected = [x for x in like if x is not None]
    results = iter(torch.ops.anchorcore.run_primitive(key, *targets.values(), expected))
    return [None if x is None else next(results) for x in like]


def _create_indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int64)


def _create_maxima(like: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), _create_indices(like, *shape)


def _get_matrix_shape(a: Tensor, b: Tensor, table: Any, keys: Any, *_: Any) -> tuple[int, int, int]:
    return get_batch_size(a, b, table, keys), a.shape[1], b.shape[1]


def _find_best_columns(*args: Any) -> BestColumns:
    like = _create_maxima(args[0], *_get_matrix_shape(*args)[:2])
    return BestColumns(*_call_operator("find_best_columns", args, *like))


def _find_best_pairs(*args: Any) -> BestPairs:
    (a, *_, mark, _), (count, n, m) = args, _get_matrix_shape(*args)
    marks = None if mark is None else _create_indices(a, count, n)
    like = *_create_maxima(a, count, n), *_create_maxima(a, count, m), marks
    return BestPairs(*_call_operator("find_best_pairs", args, *like))


def _find_top_k(*args: Any) -> TopK:
    (a, *_, k, _), (count, _, m) = args, _get_matrix_shape(*args)
    return TopK(*_call_operator("find_top_k", args, *_create_maxima(a, count, m, k)))


def _resolve_conflicts(*args: Any) -> Resolution:
    a, (_, n, m), count = args[0], _get_matrix_shape(*args), get_batch_size(*args[:5])
    like = _create_indices(a, count, n), a.new_empty((count, n)), a.new_empty((count, m, 2))
    return Resolution(*_call_operator("resolve_conflicts", args, *like))


def _solve_assignment(cost: Tensor, valid: Tensor | None) -> Assignment:
    like = [_create_indices(cost, get_batch_size(cost, valid), size) for size in cost.shape[1:]]
    return Assignment(*_call_operator("solve_assignment", (cost, valid), *like))


def _mark_largest(values: Tensor, counts: Tensor | None, count: int) -> Any:
    like = values.new_empty((get_batch_size(values, counts), values.shape[1]), dtype=torch.bool)
    return _call_operator("mark_largest", (values, counts, count), like)[0]


def _create_candidates(rows: Tensor, *shape: int) -> tuple[Tensor, ...]:
    scores, labels = _create_maxima(rows, *shape)
    return rows.new_empty((*shape, rows.shape[-1])), scores, labels, _create_indices(rows, *shape)


def _select_candidates(*args: Any) -> Candidates:
    rows, scores, *_, every_label, limit, padded = args
    length = scores.shape[1] * (scores.shape[2] if every_label else 1)
    length = limit if limit is not None and (padded or limit < length) else length
    like = _create_candidates(rows, scores.shape[0], length)
    return Candidates(*_call_operator("select_candidates", (*args[:-2], length, True), *like))


def _suppress_candidates(*args: Any) -> Candidates:
    rows, *_, limit = args
    like = _create_candidates(rows, rows.shape[0], limit)
    return Candidates(*_call_operator("suppress_candidates", args, *like))


class OperatorEngine(ArrayEngine):
    """The engine that ``torch.compile`` traces."""

    find_best_columns: Any = staticmethod(_find_best_columns)
    find_best_pairs: Any = staticmethod(_find_best_pairs)
    find_top_k: Any = staticmethod(_find_top_k)
    resolve_conflicts: Any = staticmethod(_resolve_conflicts)
    solve_assignment: Any = staticmethod(_solve_assignment)
    mark_largest: Any = staticmethod(_mark_largest)
    select_candidates: Any = staticmethod(_select_candidates)
    suppress_candidates: Any = staticmethod(_suppress_candidates)


OPERATOR_ENGINE = OperatorEngine()
